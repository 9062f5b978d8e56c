// A run's history as charts. Each is made once, and then only gets new data. uPlot draws the axes and the run's own line.

const CHART_HEIGHT = 180;
const PALETTE = 8; // colours, which page.css has
const MAX_TOLD = 6; // trainers, or events, in one tooltip
const REACH = 6; // pixels from the cursor, within which an event counts as under it
const plots = new Map(); // by the element that holds one
const resizer = new ResizeObserver((entries) => {
  for (const { target, contentRect } of entries) plots.get(target)?.setSize({ width: contentRect.width, height: CHART_HEIGHT });
});
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const isKnown = (value) => value !== null && value !== undefined;

// A trainer that has restarted has a line for each of its lives, under one name. Two that are present are two trainers.
function trainersOf({ lines }) {
  const trainers = [];
  for (const line of lines) {
    const same = !line.present && trainers.find((each) => each.name === line.name);
    if (same) same.lines.push(line);
    else trainers.push({ name: line.name, peer_id: line.peer_id, lines: [line] });
  }
  trainers.sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }) || a.peer_id.localeCompare(b.peer_id));
  return trainers.map((each, at) => ({ ...each, colour: `line-${at % PALETTE}` }));
}

// `first` and `last` are the points that are shown.
function chartsOf(run, history, events, trainers) {
  const [{ times }, { zoom, trainer }] = [history, choicesOf(run)];
  const [from, to] = zoom ?? [times.at(-1) - view.range, Infinity];
  const last = Math.max(times.findLastIndex((time) => time <= to), 0);
  const first = Math.max(Math.min(times.findIndex((time) => time >= from), last - 1), 0);
  const chosen = trainers.find((each) => each.lines.some((line) => line.peer_id === trainer?.peer_id));
  const isChosen = ({ peer_id }) => !!chosen?.lines.some((line) => line.peer_id === peer_id);
  const chart = (key, name, values, own, rest) => {
    const lines = trainers.flatMap((each) => each.lines.map((line) => ({ ...each, values: own(line), chosen: each === chosen })));
    const known = lines.filter((line) => line.values?.some(isKnown));
    return { key, name, values, lines: known, run, history, events, first, last, chosen, isChosen, ...rest };
  };
  const ofMetric = (name) => (line) => Object.hasOwn(line.metrics, name) && line.metrics[name] || null;
  return {
    metrics: byImportance(Object.keys(history.metrics)).map((name) => chart(`metric ${name}`, name, history.metrics[name], ofMetric(name))),
    others: [
      chart("speed", "samples a second", history.samples_per_second, (line) => line.samples_per_second, { fromZero: true }),
      chart("step", "seconds a step, without waits", null, (line) => line.step_seconds, { fromZero: true }),
      chart("peers", "trainers", history.peers, () => null, { fromZero: true, whole: true }),
    ].filter((each) => each.values || each.lines.length),
  };
}

function caption({ values, history, first, last }) {
  const at = values?.findLastIndex((value, point) => point <= last && isKnown(value)) ?? -1;
  return at >= first && `${figure(values[at])} at epoch ${history.epochs[at]}`;
}

const reachOf = (plot) => plot.posToVal(REACH, "x") - plot.posToVal(0, "x");

function describePoint(plot, chart, at) {
  const [{ times, epochs, peers }, reach] = [chart.history, reachOf(plot)];
  const own = chart.lines.filter((line) => isKnown(line.values[at])).sort((a, b) => b.chosen - a.chosen || b.values[at] - a.values[at]);
  const near = chart.events.filter((each) => each.end >= Math.min(times[at] - reach, (times[at - 1] ?? 0) + 0.01) && each.time <= times[at] + reach);
  const row = (name, value, shape) => html("p", { class: "reading" }, html("span", {}, shape, clip(name, 28)), html("b", {}, value));
  const rest = (all) => all.length > MAX_TOLD && html("p", { class: "soft" }, `and ${all.length - MAX_TOLD} more`);
  const snapshot = !chart.fromZero && snapshotAt(chart.run, backFromPoint(chart, at, reach));
  near.sort((a, b) => !a.label - !b.label);
  return [
    html("p", { class: "soft" }, `${moment(times[at])}, epoch ${epochs[at]}`),
    peers[at] === null ? html("p", {}, "Nothing was recorded until then.")
      : (chart.values || !own.length) && row(chart.name, isKnown(chart.values?.[at]) ? figure(chart.values[at]) : "none"),
    own.slice(0, MAX_TOLD).map((line) => row(line.name, figure(line.values[at]), html("i", { class: line.colour }))), rest(own),
    near.slice(0, MAX_TOLD).map((each) => html("p", { class: `toned ${each.tone}` }, each.sentence)), rest(near),
    snapshot && html("p", { class: "soft" }, `Click for the snapshot before: epoch ${snapshot.epoch}`),
  ];
}

// Beside the cursor where that fits, and otherwise above the chart, clear of a finger. Always within the screen.
function tell(holder) {
  const [plot, tip] = [plots.get(holder), document.getElementById("tip")];
  if (!isKnown(plot?.cursor.idx) || plot.cursor.left < 0) {
    if (tip.holder === holder) tip.hidden = true;
    return;
  }
  show("tip", describePoint(plot, holder.chart, holder.chart.first + plot.cursor.idx));
  Object.assign(tip, { holder, hidden: false });
  const [box, screen, { width, height }] = [plot.over.getBoundingClientRect(), document.documentElement, tip.getBoundingClientRect()];
  const x = box.left + plot.cursor.left;
  const beside = screen.clientWidth > 2 * width + 48 && (x + 16 + width < screen.clientWidth ? x + 16 : x - 16 - width);
  const [left, top] = beside ? [beside, box.top] : [x - width / 2, box.top > height + 36 ? box.top - height - 32 : box.bottom + 24];
  tip.style.left = `${Math.max(4, Math.min(left, screen.clientWidth - width - 4))}px`;
  tip.style.top = `${Math.max(4, Math.min(top, screen.clientHeight - height - 4))}px`;
}

function drawLines(plot, { lines, chosen, history, first, last, values }, inFront) {
  const { ctx, bbox } = plot;
  ctx.beginPath();
  ctx.rect(bbox.left, bbox.top, bbox.width, bbox.height);
  ctx.clip();
  const [xs, strokes] = [history.times.map((time) => plot.valToPos(time, "x", true)), new Map()];
  for (const line of lines.filter((each) => each.chosen === inFront)) {
    if (!strokes.has(line.colour)) strokes.set(line.colour, colour(line.colour));
    const globalAlpha = inFront ? 1 : chosen || lines.length > 4 * PALETTE ? 0.2 : values ? 0.55 : 0.9;
    Object.assign(ctx, { strokeStyle: strokes.get(line.colour), globalAlpha, lineWidth: (inFront ? 2.4 : 1.1) * uPlot.pxRatio, lineCap: "round", lineJoin: "bevel" });
    ctx.beginPath();
    for (let at = first; at <= last; at++) {
      if (!isKnown(line.values[at])) continue;
      const y = Math.max(-1e4, Math.min(plot.valToPos(line.values[at], "y", true), 1e4));
      if (at === first || !isKnown(line.values[at - 1])) ctx.moveTo(xs[at], y);
      ctx.lineTo(xs[at], y);
    }
    ctx.stroke();
  }
}

function drawSnapshotMarks(plot, { run, fromZero }) {
  const [{ ctx, bbox }, side] = [plot, 5 * uPlot.pxRatio];
  ctx.fillStyle = colour("info");
  for (const { saved } of fromZero ? [] : run.snapshots) {
    if (saved < plot.scales.x.min || saved > plot.scales.x.max) continue;
    ctx.fillRect(plot.valToPos(saved, "x", true) - side / 2, bbox.top + bbox.height, side, side);
  }
}

const TICK_DAY = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });
function timeTick(time, step) {
  const date = new Date(time * 1000);
  const clock = date.toTimeString().slice(0, step < 60 ? 8 : 5);
  return step >= 86400 || clock === "00:00" ? TICK_DAY.format(date) : clock;
}

// Neither a past spike nor one trainer that diverges may flatten the run's line. They leave the chart at its edge.
function valueRange({ values, lines, first, last, fromZero }) {
  const known = (curves) => curves.flatMap((curve) => curve.slice(first, last + 1)).filter(isKnown).map((it) => Math.max(-1e300, Math.min(it, 1e300)));
  const all = Float64Array.from(known([values ?? [], ...lines.map((line) => line.values)])).sort();
  const main = known([values ?? [], ...lines.filter((line) => line.chosen).map((line) => line.values)]);
  if (!all.length) return [0, 1];
  let [low, high] = [all[0], all.at(-1)];
  if (values && main.length) {
    const sorted = Float64Array.from(main).sort();
    const [min, usual] = [sorted[0], sorted[Math.floor(0.8 * sorted.length)]];
    const max = fromZero ? sorted.at(-1) : Math.min(sorted.at(-1), Math.max(usual + 2 * (usual - min || Infinity), main[0], main.at(-1)));
    [low, high] = [Math.max(low, min - (max - min) / 4), Math.min(high, max + (max - min) / 4)];
  }
  return fromZero ? [0, 1.1 * high || 1] : uPlot.rangeNum(low, high, 0.1, true);
}

function goBack(holder) {
  const [plot, { chart }] = [plots.get(holder), holder];
  if (chart.fromZero || !isKnown(plot.cursor.idx)) return;
  choose(chart.run, { back: { ...backFromPoint(chart, chart.first + plot.cursor.idx, reachOf(plot)), chart: chart.key } });
}

function zoomIn(plot, run) {
  const { left, width } = plot.select;
  plot.setSelect({ width: 0, height: 0 }, false);
  if (width > REACH) choose(run, { zoom: [plot.posToVal(left, "x"), plot.posToVal(left + width, "x")] });
}

function makePlot(holder) {
  const line = { stroke: () => colour("line"), width: 1 };
  const axis = { stroke: () => colour("soft"), font: "11px system-ui, sans-serif", grid: line, ticks: { show: false }, gap: 8 };
  const tick = (value) => (Math.abs(value) >= 1e4 && Math.abs(value) < 1e15 ? (value < 0 ? "-" : "") + scaled(Math.abs(value), "") : figure(value));
  const whole = holder.chart.whole && { incrs: [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 5000] };
  const layer = (drawLayer, ...rest) => (plot) => {
    plot.ctx.save();
    drawLayer(plot, holder.chart, ...rest);
    plot.ctx.restore();
  };
  const plot = new uPlot({
    width: holder.clientWidth, height: CHART_HEIGHT, padding: [LANES_OF_MARKS.count * LANES_OF_MARKS.height + 2, 20, 0, 0], legend: { show: false },
    cursor: { y: false, drag: { x: true, y: false, setScale: false, dist: REACH } },
    scales: { x: { range: (_, min, max) => [Math.min(min, max - 10), max] }, y: { range: () => valueRange(holder.chart) } },
    axes: [
      // Ticks that are 30 s apart, or less, show their seconds.
      { ...axis, size: 26, space: (_, __, min, max, width) => (30 * width >= 42 * (max - min) ? 64 : 42), grid: { show: false }, values: (_, times, __, ___, step) => times.map((time) => timeTick(time, step)) },
      { ...axis, size: 52, space: 28, values: (_, values) => values.map(tick), ...whole },
    ],
    series: [{}, { stroke: () => colour("ink"), width: 1.7, paths: whole ? uPlot.paths.stepped({ align: 1 }) : undefined, points: { show: false } }],
    hooks: {
      drawAxes: [layer(drawLines, false)],
      draw: [layer(drawLines, true), layer(drawEvents), layer(drawSnapshotMarks)],
      setCursor: [() => tell(holder)],
      setSelect: [(plot) => zoomIn(plot, holder.chart.run)],
    },
  }, [[], []], holder);
  const touch = (event) => event.pointerType === "touch" && plot.setCursor({ left: Math.max(0, Math.min(event.offsetX, plot.over.clientWidth)), top: 10 });
  for (const name of ["pointerdown", "pointermove"]) plot.over.addEventListener(name, touch);
  plot.over.addEventListener("click", () => goBack(holder));
  resizer.observe(holder);
  return plot;
}

function onKey(event) {
  const holder = event.currentTarget.querySelector(".plot");
  const plot = plots.get(holder);
  const last = plot.data[0].length - 1;
  const from = plot.cursor.idx ?? last + 1;
  const stride = Math.ceil(last / 100) || 1;
  const to = { ArrowLeft: from - stride, ArrowRight: from + stride, Home: 0, End: last }[event.key];
  if (event.key === "Enter") goBack(holder);
  if (to === undefined) return;
  event.preventDefault();
  plot.setCursor({ left: plot.valToPos(plot.data[0][Math.max(0, Math.min(to, last))], "x"), top: 10 });
}

const hideCursor = (holder) => plots.get(holder)?.setCursor({ left: -10, top: -10 });

function drawChart(chart) {
  const blur = (event) => hideCursor(event.currentTarget.querySelector(".plot"));
  return html("figure", { class: "chart", "data-key": chart.key, tabindex: 0, keydown: onKey, blur },
    html("figcaption", {}, html("b", { title: chart.name }, chart.name), html("output", { "aria-live": "off" }, caption(chart))),
    html("div", { class: "plot" }));
}

// `every` has the page's charts, in their order.
function fillCharts(every) {
  for (const [holder, plot] of plots) {
    if (holder.isConnected) continue;
    hideCursor(holder);
    resizer.unobserve(holder);
    plot.destroy();
    plots.delete(holder);
  }
  document.querySelectorAll(".plot").forEach((holder, at) => {
    const { history, values, first, last } = (holder.chart = every[at]);
    const times = history.times.slice(first, last + 1);
    if (!plots.has(holder)) plots.set(holder, makePlot(holder));
    plots.get(holder).setData([times, values?.slice(first, last + 1) ?? times.map(() => null)]);
  });
}

addEventListener("scroll", () => hideCursor(document.getElementById("tip").holder));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => plots.forEach((plot) => plot.redraw(false)));
