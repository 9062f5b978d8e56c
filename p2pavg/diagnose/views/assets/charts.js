// A run's history as charts, which uPlot draws. Each is made once, and then only gets new data.

const CHART_HEIGHT = 160;
const MAX_TOLD = 3; // joins and losses in one readout
const plots = new Map(); // by the element that holds one
const resizer = new ResizeObserver((entries) => {
  for (const { target, contentRect } of entries) plots.get(target)?.setSize({ width: contentRect.width, height: CHART_HEIGHT });
});
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

function seriesOf(history) {
  const start = history.times.findIndex((time) => time >= history.times.at(-1) - view.range);
  const [times, epochs] = [history.times.slice(start), history.epochs.slice(start)];
  const series = (key, name, values, rest) => ({ key, name, times, epochs, values: values.slice(start), changes: history.changes, ...rest });
  return [
    ...byImportance(Object.keys(history.metrics)).map((name) => series(`metric ${name}`, name, history.metrics[name])),
    series("speed", "samples a second", history.samples_per_second, { fromZero: true }),
    series("peers", "peers", history.peers, { fromZero: true, whole: true }),
  ];
}

// The last point's reading, or the one under the cursor with the joins and losses near it.
function readout({ times, epochs, values, changes }, at) {
  const reading = (point) => `${values[point] === null ? "none" : figure(values[point])} at epoch ${epochs[point]}`;
  if (at === null || at >= times.length) return [reading(Math.max(values.findLastIndex((value) => value !== null), 0))];
  const reach = (times.at(-1) - times[0]) / 100;
  const near = changes.filter(({ time }) => Math.abs(time - times[at]) <= reach || (time > times[at - 1] && time <= times[at]));
  const told = near.slice(0, MAX_TOLD).map((each) => (each.joined ? `${each.name} joined` : `${each.name} was lost: ${each.detail}`));
  return [reading(at), [moment(times[at]), ...told, near.length > MAX_TOLD && `and ${near.length - MAX_TOLD} more`].filter(Boolean).join("; ")];
}

function tell(holder) {
  const [reading, where] = readout(holder.series, plots.get(holder)?.cursor.idx ?? null);
  patchChildren(holder.parentNode.querySelector("output"), html("div", {}, reading));
  patchChildren(holder.closest(".run").querySelector(".where"), html("div", {}, where));
}

// Joins point up and losses down, so that they differ without their colours.
function drawChanges(plot, { changes }) {
  const { ctx, bbox } = plot;
  const size = 4 * uPlot.pxRatio;
  ctx.save();
  for (const [joined, tone] of [[true, "ok"], [false, "error"]]) {
    const places = changes.filter((each) => each.joined === joined).map((each) => Math.round(plot.valToPos(each.time, "x", true)));
    const shown = [...new Set(places)].filter((x) => x >= bbox.left - 1 && x <= bbox.left + bbox.width + 1);
    const [base, tip] = joined ? [bbox.top + bbox.height, -1.6 * size] : [bbox.top, 1.6 * size];
    ctx.fillStyle = colour(tone);
    ctx.globalAlpha = 0.3;
    if (shown.length <= 40) for (const x of shown) ctx.fillRect(x, bbox.top, uPlot.pxRatio, bbox.height);
    ctx.globalAlpha = 1;
    ctx.fill(new Path2D(shown.map((x) => `M${x - size} ${base}h${2 * size}l${-size} ${tip}z`).join("")));
  }
  ctx.restore();
}

const TICK_DAY = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });
function timeTick(time, step) {
  const date = new Date(time * 1000);
  const clock = date.toTimeString().slice(0, step < 60 ? 8 : 5);
  return step >= 86400 || clock === "00:00" ? TICK_DAY.format(date) : clock;
}

function valueRange({ fromZero }, min, max) {
  if (min === null) return [0, 1];
  const [low, high] = [min, max].map((each) => Math.max(-1e300, Math.min(each, 1e300)));
  return fromZero ? [0, 1.15 * high || 1] : uPlot.rangeNum(low, high, 0.1, true);
}

function makePlot(holder) {
  const line = { stroke: () => colour("line"), width: 1 };
  const axis = { stroke: () => colour("soft"), font: "11px system-ui, sans-serif", grid: line, ticks: { show: false }, gap: 4 };
  const tick = (value) => (Math.abs(value) >= 1e4 && Math.abs(value) < 1e15 ? (value < 0 ? "-" : "") + scaled(Math.abs(value), "") : figure(value));
  const whole = holder.series.whole && { incrs: [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 5000] };
  resizer.observe(holder);
  return new uPlot({
    width: holder.clientWidth, height: CHART_HEIGHT, padding: [8, 26, 0, 0], legend: { show: false },
    cursor: { y: false, drag: { x: false, y: false } },
    scales: {
      x: { range: (_, min, max) => [Math.min(min, max - 10), max] },
      y: { range: (_, min, max) => valueRange(holder.series, min, max) },
    },
    axes: [
      { ...axis, size: 24, space: 64, grid: { show: false }, values: (_, times, __, ___, step) => times.map((time) => timeTick(time, step)) },
      { ...axis, size: 52, space: 28, values: (_, values) => values.map(tick), ...whole },
    ],
    series: [{}, { stroke: () => colour("move"), width: 1.8, paths: whole ? uPlot.paths.stepped({ align: 1 }) : undefined, points: { show: (plot) => plot.data[0].length < 3 } }],
    hooks: { draw: [(plot) => drawChanges(plot, holder.series)], setCursor: [() => holder.isConnected && tell(holder)] },
  }, [[], []], holder);
}

function moveCursor(event) {
  const plot = plots.get(event.currentTarget.querySelector(".plot"));
  const last = plot.data[0].length - 1;
  const from = plot.cursor.idx ?? last + 1;
  const stride = Math.ceil(last / 100) || 1;
  const to = { ArrowLeft: from - stride, ArrowRight: from + stride, Home: 0, End: last }[event.key];
  if (to === undefined) return;
  event.preventDefault();
  plot.setCursor({ left: plot.valToPos(plot.data[0][Math.max(0, Math.min(to, last))], "x"), top: 10 });
}

function drawChart(series) {
  const blur = (event) => plots.get(event.currentTarget.querySelector(".plot"))?.setCursor({ left: -10, top: -10 });
  const attributes = { class: "chart", "data-key": series.key, tabindex: 0, keydown: moveCursor, blur };
  return html("figure", attributes,
    html("figcaption", {}, html("b", { title: series.name }, series.name), html("output", { "aria-live": "off" }, readout(series, null)[0])),
    html("div", { class: "plot" }));
}

// `every` has the series of the page's charts, in their order.
function fillCharts(every) {
  for (const [holder, plot] of plots) {
    if (holder.isConnected) continue;
    resizer.unobserve(holder);
    plot.destroy();
    plots.delete(holder);
  }
  document.querySelectorAll(".plot").forEach((holder, at) => {
    holder.series = every[at];
    if (!plots.has(holder)) plots.set(holder, makePlot(holder));
    plots.get(holder).setData([every[at].times, every[at].values]);
  });
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => plots.forEach((plot) => plot.redraw(false)));
