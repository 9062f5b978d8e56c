// What is kept of a run: its ledger, its snapshots and its rollbacks. And the way from a moment back to a snapshot.

const MAX_CREDITS = 8; // before the rest fold away
const MAX_SNAPSHOTS = 5;

// The one that `p2pavg rollback` takes. A generation's history goes back through the rollback that began it.
function snapshotAt(run, { generation, epoch }) {
  const own = run.snapshots.filter((each) => each.generation === generation && each.epoch <= epoch);
  const origin = run.rollbacks.findLast((each) => each.generation === generation && each.from_generation < generation);
  if (own.length || !origin) return own.sort((a, b) => b.epoch - a.epoch || a.saved - b.saved)[0];
  return snapshotAt(run, { generation: origin.from_generation, epoch: Math.min(epoch, origin.epoch) });
}

const backFromSpike = ({ generation, epoch, time }) => ({ generation, epoch, before: `the spike of ${moment(time)}` });

// A spike's mark knows the last good epoch. Without one, a loss that is rising is followed down to where it began to.
function backFromPoint({ name, history, events }, at, reach) {
  const { times, epochs, generations } = history;
  const [values, generation] = [history.metrics[name], generations[at] ?? 0];
  const spike = events.findLast((each) => each.kind === "spike" && each.generation === generation && each.time <= times[at] + reach);
  if (spike) {
    const first = times.findIndex((time) => time >= spike.time);
    const good = values.slice(0, first).findLast((value) => value !== null);
    const lasts = values.slice(first, at + 1).every((value) => value === null || value > good + 0.1 * Math.abs(good));
    if (lasts || times[at] <= spike.time + reach) return backFromSpike(spike);
  }
  let foot = at;
  while (name.includes("loss") && foot > 0 && values[foot - 1] !== null && values[foot - 1] < values[foot]) foot--;
  return { generation, epoch: Math.min(epochs[Math.max(foot - 1, 0)], epochs[at]), before: moment(times[at]) };
}

function backButton(run, back, label) {
  const click = (event) => {
    const card = event.target.closest(".run");
    choose(run, { back });
    card.querySelector(".back").focus();
  };
  return html("button", { class: "plain", click }, label);
}

const metricsOf = (snapshot) => Object.entries(snapshot.metrics).map(([name, value]) => `${clip(name, 24)} ${figure(value)}`).join(", ");

function describeBack(swarm, run, back) {
  const snapshot = snapshotAt(run, back);
  if (!snapshot) {
    const why = run.snapshots.length ? `The earliest is of epoch ${Math.min(...run.snapshots.map((each) => each.epoch))}.` : "";
    return html("p", {}, `No seed that answers has a snapshot from before ${back.before ?? "that"}. ${why}`);
  }
  const history = run.generation || run.rollbacks.length ? ` --generation ${snapshot.generation}` : "";
  const command = `p2pavg rollback ${swarm.run_options[swarm.runs.indexOf(run)]} --epoch ${snapshot.epoch}${history}`;
  const facts = [`saved ${moment(snapshot.saved)}`, metricsOf(snapshot)].filter(Boolean).join(", with ");
  return [
    html("p", {}, back.before ? `The last snapshot before ${back.before} is of ` : "The snapshot of ", html("b", {}, `epoch ${snapshot.epoch}`),
      `, ${facts}. `, back.before && back.generation < run.generation && "The run has been rolled back since. ",
      `It is now at epoch ${run.epoch}, and this takes it to that snapshot:`),
    html("code", { class: "command", "data-key": command }, command),
    html("p", { class: "soft" }, "An owner runs it, with the seed's whole address in P2PAVG_INITIAL_PEERS or after --initial-peers."),
  ];
}

function drawBack(swarm, run, back) {
  return html("div", { class: "back", tabindex: -1, role: "status" },
    html("div", {}, describeBack(swarm, run, back)),
    html("button", { class: "plain", click: () => choose(run, { back: null }) }, "Close"));
}

function drawLedger({ run_id, ledger }) {
  const [option, total] = [`ledger ${run_id}`, ledger.reduce((sum, each) => sum + each.samples, 0)];
  const rows = ledger.slice(0, view.open.has(option) ? Infinity : MAX_CREDITS).map(({ name, samples }) =>
    keyedRow(name, [html("span", { title: name }, clip(name, 32)), WHOLE.format(samples), bar(samples / total, ledger[0].samples / total)]));
  return total > 0 && html("section", { class: "ledger" },
    heading("Ledger", "who has trained it", ledger.length > MAX_CREDITS && more(option, `all ${ledger.length}`)),
    html("div", { class: "scroll tall" }, table(["", "Samples", "Share of the whole run"], rows, "list")));
}

function snapshotRow(run, snapshot) {
  const { generation, epoch, saved } = snapshot;
  const isTarget = run.rollbacks.some((each) => each.from_generation === generation && each.saved === saved);
  const notes = [snapshot.final && "final", !snapshot.current && "undone", isTarget && "rolled back to"];
  return keyedRow(`${snapshot.seed} ${saved}`, [
    [`epoch ${epoch}`, notes.filter(Boolean).map((note) => html("span", { class: "soft" }, `, ${note}`))],
    html("span", { title: `${scaled(snapshot.bytes, "B")} on ${snapshot.seed}, of generation ${generation}` }, moment(saved)),
    metricsOf(snapshot),
    backButton(run, { generation, epoch }, "Roll back"),
  ]);
}

function drawSnapshots(run) {
  const [option, total] = [`snapshots ${run.run_id}`, run.snapshots.length];
  const shown = run.snapshots.toReversed().slice(0, view.open.has(option) ? Infinity : MAX_SNAPSHOTS);
  const rollbacks = run.rollbacks.toReversed().slice(0, view.open.has(option) ? Infinity : MAX_SNAPSHOTS);
  return total + rollbacks.length > 0 && html("section", { class: "snapshots" },
    heading("Snapshots", null, Math.max(total, run.rollbacks.length) > MAX_SNAPSHOTS && more(option, `all ${total}`)),
    html("div", { class: "scroll tall" }, table(["", "Saved", "Metrics", ""], shown.map((each) => snapshotRow(run, each)))),
    rollbacks.map((each) => html("p", { class: "rollback soft" },
      `A rollback began generation ${each.generation} at epoch ${each.epoch}, from the snapshot of ${moment(each.saved)}.`)));
}
