// Each training run: its state, its figures, its charts and its trainers. And who has left.

const STATES = { training: "ok", waiting: "info", finished: "info", stalled: "error", gone: "error", "not seen": "info" };
const RANGES = [["Hour", 3600], ["Day", 86400], ["All", Infinity]];
const MAX_FIGURES = 4; // metrics, before the rest fold away
const MAX_TRAINERS = 50;
const MAX_DEPARTED = 5;

const byImportance = (names) => names.toSorted((a, b) => (b === "loss") - (a === "loss"));
const metricOf = (holder, name) => (Object.hasOwn(holder.metrics, name) ? figure(holder.metrics[name]) : "");

function drawFigures(run, names) {
  const live = run.peers.length > 0;
  const figures = [
    ["epoch", WHOLE.format(run.epoch)],
    live && ["samples a second", figure(run.samples_per_second)],
    run.samples !== null && ["samples", WHOLE.format(run.samples)],
    [run.peers.length === 1 ? "peer" : "peers", String(run.peers.length)],
    ...names.map((name) => [clip(name, 32), metricOf(run, name)]),
  ];
  return html("div", { class: "figures" },
    figures.filter(Boolean).map(([name, value]) => html("div", { "data-key": name }, html("b", {}, value), html("span", {}, name))));
}

function trainerRow(swarm, trainer, doing, names, largest) {
  const tone = trainer.activity === "stopped" || trainer.benched ? "toned warning" : null;
  return keyedRow(trainer.peer_id, [
    peerButton(swarm.byId.get(trainer.peer_id), 28),
    html("span", { class: tone }, doing),
    String(trainer.epoch),
    figure(trainer.samples_per_second),
    trainer.share !== null && [html("meter", { value: trainer.share / largest, "aria-hidden": true }), percent(trainer.share)],
    percent(trainer.computing),
    trainer.route,
    ...names.map((name) => metricOf(trainer, name)),
  ]);
}

function drawTrainers(swarm, run, doings, names) {
  const [option, largest] = [`trainers ${run.run_id}`, Math.max(1e-9, ...run.peers.map((each) => each.share))];
  const limit = view.open.has(option) ? Infinity : MAX_TRAINERS;
  const shown = run.peers.map((trainer, at) => ({ trainer, at, blame: swarm.culprits[trainer.peer_id] }));
  if (shown.length > MAX_TRAINERS) shown.sort((a, b) => !a.blame - !b.blame);
  const rows = shown.slice(0, limit).map(({ trainer, at }) => trainerRow(swarm, trainer, doings[at], names, largest));
  const headers = ["Trainer", "Doing", "Epoch", "Samples a second", "Share of the samples", "Computing", "Route", ...names.map((name) => clip(name, 24))];
  return [
    html("div", { class: "scroll tall" }, table(headers, rows)),
    shown.length > MAX_TRAINERS && html("div", { class: "more" }, toggle(option, limit > MAX_TRAINERS ? "Show fewer" : `Show all ${shown.length} trainers`)),
  ];
}

function drawRanges() {
  const choose = (range) => () => {
    view.range = range;
    drawRuns(view.swarm);
  };
  return html("div", { class: "ranges", role: "group", "aria-label": "The charts' time" },
    RANGES.map(([name, range]) => html("button", { class: "plain", "aria-pressed": view.range === range, click: choose(range) }, name)));
}

// `charted` receives the series of the charts that are drawn.
function drawRun(swarm, run, [state, doings], charted) {
  const history = swarm.history.find((each) => each.run_id === run.run_id && each.times.length);
  const option = `metrics ${run.run_id}`;
  const limit = view.open.has(option) ? Infinity : MAX_FIGURES;
  const names = byImportance(Object.keys(run.metrics)).slice(0, limit);
  const every = history ? seriesOf(history) : [];
  const series = every.filter((_, at) => at < limit || at >= every.length - 2);
  const total = Math.max(Object.keys(run.metrics).length, every.length - 2);
  const quiet = state !== "training" && run.seconds_since_step !== null;
  const since = !quiet ? "" : run.peers.length ? `no step for ${duration(run.seconds_since_step)}` : `since ${moment(swarm.time - run.seconds_since_step)}`;
  charted.push(...series);
  return html("article", { class: "card run", "data-key": run.run_id },
    html("div", { class: "title" }, html("h2", {}, clip(run.run_id, 80)), html("span", { class: `state ${STATES[state]}` }, state),
      html("span", { class: "soft" }, since), history && drawRanges()),
    drawFigures(run, names),
    history && [
      html("div", { class: "charts" }, series.map(drawChart)),
      legend([mark("ok", "\u25b2", "a peer joined"), mark("error", "\u25bc", "one was lost"), html("span", { class: "where", role: "status" })]),
    ],
    total > MAX_FIGURES && html("div", { class: "metrics" }, toggle(option, limit > MAX_FIGURES ? "Show fewer metrics" : `Show all ${total} metrics`)),
    run.peers.length > 0 && drawTrainers(swarm, run, doings, names));
}

// A run that only the history still has keeps its charts.
function drawRuns(swarm) {
  const charted = [];
  const past = swarm.history.filter((each) => each.times.length && !swarm.runs.some((run) => run.run_id === each.run_id));
  const asRun = ({ run_id, epochs }) => ({ run_id, epoch: epochs.at(-1), samples: null, seconds_since_step: null, metrics: {}, peers: [] });
  document.getElementById("runs").hidden = !swarm.runs.length && !past.length;
  show("runs",
    swarm.runs.map((run, at) => drawRun(swarm, run, swarm.states[at], charted)),
    past.map((history) => drawRun(swarm, asRun(history), ["not seen", []], charted)));
  fillCharts(charted);
}

function drawDeparted(swarm) {
  const [total, all] = [swarm.departed.length, view.open.has("allDeparted")];
  const rows = swarm.departed.slice(0, all ? total : MAX_DEPARTED).map((each) => keyedRow(each.peer_id, [
    html("span", { title: each.peer_id }, clip(each.name, 40)),
    `${duration(each.seconds_ago)} ago`,
    moment(swarm.time - each.seconds_ago),
    each.run_id !== null && `${clip(each.run_id, 32)}, epoch ${each.epoch}${each.finished ? ", finished" : ""}`,
    each.detail,
  ]));
  document.getElementById("departed").hidden = !total;
  show("departed", title("Departed", "within a day", total > MAX_DEPARTED && toggle("allDeparted", all ? "Show fewer" : `Show all ${total}`)),
    html("div", { class: "scroll tall" }, table(["Peer", "Last heard", "", "From", "Why"], rows)));
}
