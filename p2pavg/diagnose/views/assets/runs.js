// Each training run: its state, its figures, its charts and its trainers. And who has left.

const STATES = { training: "ok", stalled: "error", gone: "error" };
const CONDITIONS = { slow: "warning", hung: "error", frozen: "error", failed: "error" };
const RANGES = [["Hour", 3600], ["Day", 86400], ["All", Infinity]];
const MAX_FIGURES = 4; // metrics, before the rest fold away
const MAX_TRAINERS = 50;
const MAX_KEYS = 24; // to the trainers' lines
const MAX_DEPARTED = 5;

const byImportance = (names) => names.toSorted((a, b) => (b === "loss") - (a === "loss") || b.includes("loss") - a.includes("loss"));
const metricOf = (holder, name) => (Object.hasOwn(holder.metrics, name) ? figure(holder.metrics[name]) : "");

// What the reader has chosen of a run: a `trainer`, a `zoom` between two times, and where to go `back` to.
const choicesOf = (run) => view.choices.get(run.run_id) ?? {};

function choose(run, choices) {
  view.choices.set(run.run_id, { ...choicesOf(run), ...choices });
  drawRuns(view.swarm);
}

function drawFigures(run, names) {
  const figures = [
    ["epoch", WHOLE.format(run.epoch)],
    run.peers.length > 0 && ["samples a second", figure(run.samples_per_second)],
    run.samples !== null && ["samples", WHOLE.format(run.samples)],
    [run.peers.length === 1 ? "trainer" : "trainers", String(run.peers.length)],
    run.generation > 0 && ["generation", String(run.generation)],
    ...names.map((name) => [clip(name, 32), metricOf(run, name)]),
  ];
  return html("div", { class: "figures" },
    figures.filter(Boolean).map(([name, value]) => html("div", { "data-key": name }, html("b", {}, value), html("span", {}, name))));
}

function weightOf({ weight }) {
  if (weight === null || weight === 1) return weight && "in full";
  return html("span", { class: `toned ${weight ? "warning" : "error"}` }, weight ? `clipped to ${percent(weight)}` : "dropped");
}

function trainerRow(swarm, trainer, doing, names, largest) {
  const tone = CONDITIONS[trainer.condition] ?? (trainer.benched && "warning");
  return keyedRow(trainer.peer_id, [
    peerButton(swarm.byId.get(trainer.peer_id), 28),
    html("span", { class: tone ? `toned ${tone}` : null }, doing),
    ...names.map((name) => metricOf(trainer, name)),
    trainer.share !== null && bar(trainer.share, largest),
    trainer.agreement?.toFixed(2),
    weightOf(trainer),
    figure(trainer.samples_per_second),
    trainer.step_seconds !== null && duration(trainer.step_seconds),
    percent(trainer.computing),
    String(trainer.epoch),
    trainer.route,
  ]);
}

function drawTrainers(swarm, run, doings, names) {
  const [option, largest] = [`trainers ${run.run_id}`, Math.max(...run.peers.map((each) => each.share))];
  const shown = run.peers.map((trainer, at) => ({ trainer, at, blame: swarm.culprits[trainer.peer_id] }));
  if (shown.length > MAX_TRAINERS) shown.sort((a, b) => !a.blame - !b.blame);
  const rows = shown.slice(0, view.open.has(option) ? Infinity : MAX_TRAINERS)
    .map(({ trainer, at }) => trainerRow(swarm, trainer, doings[at], names, largest));
  const headers = ["", "Doing", ...names.map((name) => clip(name, 24)), "Share of the last epoch", "Agreement", "Update",
    "Samples a second", "A step", "Computing", "Epoch", "Route"];
  return html("section", { class: "trainers" },
    heading("Trainers", "agreement is the cosine between a trainer's updates and the others' mean", shown.length > MAX_TRAINERS && more(option, `all ${shown.length} trainers`)),
    html("div", { class: "scroll tall" }, table(headers, rows)));
}

function drawRanges(run) {
  const button = ([name, range]) => {
    const click = () => {
      view.range = range;
      choose(run, { zoom: null });
    };
    return html("button", { class: "plain", "aria-pressed": view.range === range && !choicesOf(run).zoom, click }, name);
  };
  return html("div", { class: "ranges", role: "group", "aria-label": "The charts' time" }, RANGES.map(button));
}

function drawKeys(run, trainers, chosen) {
  const option = `keys ${run.run_id}`;
  const shown = trainers.filter((each, at) => at < MAX_KEYS || each === chosen || view.open.has(option));
  const key = (each) => {
    const click = () => choose(run, { trainer: each === chosen ? null : each });
    return html("button", { "data-key": each.peer_id, "aria-pressed": each === chosen, title: `Show the lines of ${each.name}`, click },
      html("i", { class: each.colour }), clip(each.name, 24));
  };
  const signs = [[html("i"), "the run"], mark("ok", "\u25b2", "joined"), mark("idle", "\u25bc", "left"), run.snapshots.length > 0 && mark("info", "\u25a0", "snapshot")];
  return html("div", { class: "chips keys" }, shown.map(key), trainers.length > MAX_KEYS && more(option, `all ${trainers.length} lines`), legend(signs.filter(Boolean)));
}

// `charted` receives the charts that are drawn. The way back stands right below the chart that has led to it.
function drawStory(swarm, run, doings, history, charted) {
  const [option, { back }] = [`metrics ${run.run_id}`, choicesOf(run)];
  const limit = view.open.has(option) ? Infinity : MAX_FIGURES;
  const names = byImportance(Object.keys(run.metrics)).slice(0, limit);
  const [events, trainers] = history ? [eventsOf(history), trainersOf(history)] : [[], []];
  const { metrics, others } = history ? chartsOf(run, history, events, trainers) : { metrics: [], others: [] };
  const [charts, total] = [[...metrics.slice(0, limit), ...others], Math.max(Object.keys(run.metrics).length, metrics.length)];
  const way = back && drawBack(swarm, run, back);
  const source = back?.before && (charts.find((each) => each.key === back.chart) ?? charts[0]);
  charted.push(...charts);
  return [
    drawFigures(run, names),
    history && html("div", { class: "charts" }, charts.map((each) => [drawChart(each), each === source && way])),
    !history && !swarm.refresh && html("p", { class: "soft" }, "There are no charts, since no seed that answered had a history of this run."),
    history && drawKeys(run, trainers, charts[0].chosen),
    total > MAX_FIGURES && html("div", { class: "metrics" }, more(option, `all ${total} metrics`)),
    history && drawEventList(run, history, events),
    run.peers.length > 0 && drawTrainers(swarm, run, doings, names),
    run.ledger.length + run.snapshots.length > 0 && html("div", { class: "kept" }, drawLedger(run), drawSnapshots(run)),
    !source && way,
  ];
}

// A run with no trainers is folded, unless it is the first.
function drawRun(swarm, run, [state, doings], isFirst, charted) {
  const history = swarm.history.find((each) => each.run_id === run.run_id && each.times.length);
  const [option, folds] = [`run ${run.run_id}`, !isFirst && !run.peers.length];
  const isOpen = !folds || view.open.has(option);
  const quiet = state !== "training" && run.seconds_since_step !== null;
  const since = !quiet ? "" : run.peers.length ? `no step for ${duration(run.seconds_since_step)}` : `since ${moment(swarm.time - run.seconds_since_step)}`;
  return html("article", { class: "card run", "data-key": run.run_id },
    html("div", { class: "title" }, html("h2", {}, clip(run.run_id, 80)), html("span", { class: `state ${STATES[state] ?? "info"}` }, state),
      html("span", { class: "soft" }, since), folds && toggle(option, isOpen ? "Fold" : "Show it"), isOpen && history && drawRanges(run)),
    isOpen && drawStory(swarm, run, doings, history, charted));
}

// A run that only the history still has keeps its charts.
function drawRuns(swarm) {
  const past = swarm.history.filter((each) => each.times.length && !swarm.runs.some((run) => run.run_id === each.run_id));
  const nothing = { samples: null, seconds_since_step: null, metrics: {}, peers: [], ledger: [], snapshots: [], rollbacks: [] };
  const [runs, charted] = [[...swarm.runs, ...past.map(({ run_id, epochs }) => ({ run_id, epoch: epochs.at(-1), ...nothing }))], []];
  document.getElementById("runs").hidden = !runs.length;
  show("runs", runs.map((run, at) => drawRun(swarm, run, swarm.states[at] ?? ["not seen", []], at === 0, charted)));
  fillCharts(charted);
}

function drawDeparted(swarm) {
  const total = swarm.departed.length;
  const rows = swarm.departed.slice(0, view.open.has("departed") ? total : MAX_DEPARTED).map((each) => keyedRow(each.peer_id, [
    html("span", { class: each.failed ? "toned error" : null, title: each.peer_id }, clip(each.name, 40)),
    `${duration(each.seconds_ago)} ago, ${moment(swarm.time - each.seconds_ago)}`,
    each.run_id !== null && `${clip(each.run_id, 32)}, epoch ${each.epoch}${each.finished ? ", finished" : ""}`,
    each.detail,
  ]));
  document.getElementById("departed").hidden = !total;
  show("departed", title("Departed", "within a day", total > MAX_DEPARTED && more("departed", `all ${total}`)),
    html("div", { class: "scroll tall" }, table(["", "Last heard", "From", "Why"], rows)));
}
