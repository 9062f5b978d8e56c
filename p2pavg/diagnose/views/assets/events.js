// What has happened in a run: its marks, and who came and went. They are drawn on each chart, and listed below them.

const MAX_EVENTS = 6; // before the rest fold away
const LANES_OF_MARKS = { count: 2, height: 14 };
// For each kind: its tone, its word on a chart, and its sentence.
const EVENTS = {
  slow: ["warning", "slow", "was slow"],
  hung: ["error", "hung", "hung"],
  frozen: ["error", "frozen", "was frozen"],
  failed: ["error", "failed", "failed"],
  dropped: ["error", "dropped", "was dropped"],
  clipped: ["warning", "clipped", "was clipped"],
  spike: ["error", "spike", "A spike"],
  rollback: ["info", "rollback", "A rollback"],
  lost: ["error", "lost", "was lost"],
  left: ["idle", null, "left"],
  joined: ["ok", null, "joined"],
  back: ["ok", null, "came back"],
};

// Those that came or went together, and for one reason, are one event.
function groupsOf(changes) {
  const [groups, missed] = [new Map(), new Set()];
  for (const change of changes) {
    const who = change.name.replace(/:\d+$/, ":"); // the default name is HOSTNAME:PID
    const kind = change.joined ? (missed.delete(who) ? "back" : "joined") : change.failed ? "failed" : change.orderly ? "left" : "lost";
    if (kind === "failed" || kind === "lost") missed.add(who);
    const key = `${change.time} ${kind} ${change.detail}`;
    const names = [...(groups.get(key)?.names ?? []), change.name];
    groups.set(key, { ...change, kind, until: change.time, names, ...(names.length > 1 && { name: `${names.length} trainers`, peer_id: null }) });
  }
  return [...groups.values()].map((each) =>
    (each.names.length > 1 ? { ...each, detail: [each.names.map((name) => clip(name, 40)).join(", "), each.detail].filter(Boolean).join(": ") } : each));
}

// The earliest first.
function eventsOf({ marks, changes, times }) {
  return [...marks, ...groupsOf(changes)]
    .map((each) => {
      const [tone, word, sentence] = EVENTS[each.kind];
      const end = each.until ?? times.at(-1);
      const length = end > each.time ? ` for ${duration(end - each.time)}${each.until === null ? " so far" : ""}` : "";
      const label = word && `${clip(each.name, 14)} ${word}`.trim();
      return { ...each, tone, end, label, sentence: `${clip(each.name, 40)} ${each.names?.length > 1 ? sentence.replace("was", "were") : sentence}${length}`.trim() };
    })
    .sort((a, b) => a.time - b.time);
}

// A trouble is a bar above the chart, with its name where that fits. Joins point up from the bottom, and leaves down.
function drawEvents(plot, { events, isChosen }) {
  const { ctx, bbox } = plot;
  const [px, right, bottom] = [uPlot.pxRatio, bbox.left + bbox.width, bbox.top + bbox.height];
  const place = (time) => Math.max(bbox.left, Math.min(plot.valToPos(time, "x", true), right));
  const shown = events.filter((each) => each.end >= plot.scales.x.min && each.time <= plot.scales.x.max);
  const [taken, tones] = [Array.from({ length: LANES_OF_MARKS.count }, () => []), new Map()];
  const rank = (each) => (each.peer_id ? (isChosen(each) ? 0 : 2) : 1);
  Object.assign(ctx, { font: `${11 * px}px system-ui, sans-serif`, textAlign: "left", textBaseline: "bottom" });
  for (const event of shown.toReversed().sort((a, b) => rank(a) - rank(b))) {
    const from = place(event.time);
    const width = Math.max(place(event.end) - from, 2 * px);
    if (!tones.has(event.tone)) tones.set(event.tone, colour(event.tone === "idle" ? "soft" : event.tone));
    Object.assign(ctx, { fillStyle: tones.get(event.tone), globalAlpha: 1 });
    if (!event.label) {
      const [base, tip] = event.joined ? [bottom, -7 * px] : [bottom - 7 * px, 7 * px];
      ctx.fill(new Path2D(`M${from - 4 * px} ${base}h${8 * px}l${-4 * px} ${tip}z`));
      continue;
    }
    const length = ctx.measureText(event.label).width + 6 * px;
    const start = Math.min(from, ctx.canvas.width - length);
    const span = [start, Math.max(start + length, from + width)];
    const lane = taken.findIndex((spans) => spans.every(([left, end]) => end <= span[0] || left >= span[1]));
    const y = bbox.top - (2 + Math.max(lane, 0) * LANES_OF_MARKS.height) * px;
    ctx.fillRect(from, y, width, 2 * px);
    if (lane >= 0) {
      taken[lane].push(span);
      ctx.fillText(event.label, start, y);
    }
    ctx.globalAlpha = width > 2 * px ? 0.1 : 0.35;
    if (lane >= 0 && width < bbox.width / 2) ctx.fillRect(from, y, width > 2 * px ? width : px, bottom - y);
  }
}

function eventRow(run, history, event) {
  const zoom = ({ target }) => {
    target.closest(".run").querySelector(".chart").scrollIntoView({ block: "nearest" });
    const [from, to] = [event.time, event.end].map((time) => Math.max(history.times.findLastIndex((each) => each <= time), 0));
    const margin = Math.max(12, to - from);
    const times = [Math.max(from - margin, 0), Math.min(to + margin, history.times.length - 1)].map((at) => history.times[at]);
    choose(run, { zoom: times, trainer: event.peer_id ? event : null });
  };
  return keyedRow(`${event.kind} ${event.peer_id} ${event.time}`, [
    html("button", { class: `toned ${event.tone}`, title: "Show it in the charts", click: zoom }, event.sentence),
    moment(event.time),
    [event.detail, event.kind === "spike" && [" ", backButton(run, backFromSpike(event), "Go back to before it")]],
  ]);
}

function drawEventList(run, history, events) {
  const [option, troubles] = [`events ${run.run_id}`, events.filter((each) => each.label || each.kind === "back")];
  const shown = view.open.has(option) ? events : (troubles.length ? troubles : events).slice(-MAX_EVENTS);
  return events.length > 0 && html("section", { class: "events" },
    heading("What happened", null, shown.length < events.length || view.open.has(option) ? more(option, `all ${events.length}`) : null),
    html("div", { class: "scroll tall" }, table(["", "When", "Why"], shown.toReversed().map((each) => eventRow(run, history, each)))));
}
