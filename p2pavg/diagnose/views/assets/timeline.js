// Recent steps, a lane for each peer. Rounds may be seconds long and hours apart, so the time between them is cut out.

const PHASES = { untriggered: "before its trigger", matchmaking: "waiting for the others", allreduce: "exchanging", commit: "committing" };
const LANES = { width: 1240, names: 170, gap: 58, top: 24, pitch: 22, limit: 24, steps: 8 };

function lanesOf(swarm, prefix) {
  const lanes = swarm.peers.flatMap((peer) => peer.averagers.filter((each) => each.prefix === prefix).map((averager) => {
    const steps = [...averager.steps, ...(averager.current ? [{ ...averager.current, running: true }] : [])];
    return { peer, steps: steps.map((step) => ({ ...step, start: -step.ago, end: stepSeconds(step) - step.ago })) };
  }));
  // From where the peer that is furthest on has its last few steps, so that all lanes cover the same rounds.
  const full = lanes.filter((lane) => lane.steps.length > LANES.steps);
  const cut = Math.max(-Infinity, ...full.map(({ steps }) => (steps.at(-LANES.steps - 1).end + steps.at(-LANES.steps).end) / 2));
  return lanes.map((lane) => ({ ...lane, steps: lane.steps.filter((step) => step.end > cut) }));
}

// Steps that overlap form a span. All spans have one scale, unless one of them would crowd out the rest.
function timeAxis(steps) {
  const spans = [];
  for (const step of steps.toSorted((a, b) => a.start - b.start)) {
    const last = spans.at(-1);
    if (last && step.start <= last.end) last.end = Math.max(last.end, step.end);
    else spans.push({ start: step.start, end: step.end });
  }
  const lengths = spans.map((span) => Math.max(span.end - span.start, 1e-6));
  const weights = lengths.map((length) => Math.min(length, 3 * median(lengths)));
  const gap = Math.min(LANES.gap, 500 / spans.length);
  const room = LANES.width - LANES.names - 24 - gap * (spans.length - 1);
  const total = weights.reduce((sum, weight) => sum + weight);
  let x = LANES.names;
  spans.forEach((span, at) => {
    Object.assign(span, { x, width: (room * weights[at]) / total, length: lengths[at], squeezed: weights[at] < lengths[at] });
    x += span.width + gap;
  });
  const at = (time) => {
    const span = spans.findLast((each) => each.start <= time);
    return span.x + (Math.min(time - span.start, span.length) / span.length) * span.width;
  };
  return { spans, at, gap };
}

// An optimizer's rounds go by their epochs, as in its log.
function stepName(steps) {
  const noun = steps.every((step) => step.epoch !== null) ? "epoch" : "round";
  const numbers = steps.map((step) => (noun === "epoch" ? step.epoch : step.number));
  const [first, last] = [Math.min(...numbers), Math.max(...numbers)];
  return first === last ? `${noun} ${first}` : `${noun}s ${first} to ${last}`;
}

function describeStep(step) {
  const outcome = step.running ? "still running" : step.applied ? `${stepName([step])}, ${count(step.size, "member")}` : "failed";
  const phases = Object.entries(PHASES).filter(([phase]) => step[phase]).map(([phase, name]) => `${name}: ${duration(step[phase])}`);
  const left = step.excluded.map((each) => `without ${each.name}: ${each.reason}, ${each.detail}`);
  return [outcome, ...(step.attempts > 1 ? [count(step.attempts, "attempt")] : []), ...phases, ...left].join("\n");
}

function drawStep(step, y, axis) {
  let time = step.start;
  const bars = Object.keys(PHASES).filter((phase) => step[phase] > 0).map((phase) => {
    const [from, to] = [axis.at(time), axis.at(Math.min((time += step[phase]), step.end))];
    return svg("rect", { class: phase, x: from, y: y + 4, width: Math.max(to - from, 1.5), height: LANES.pitch - 8 });
  });
  const [tone, sign] = step.running ? ["info", "\u25b6"] : !step.applied ? ["error", "\u2715"] : step.attempts > 1 ? ["warning", "\u21bb"] : [];
  const outcome = sign && svg("text", { class: `mark ${tone}`, x: axis.at(step.end) + 3, y: y + 16 }, sign);
  return svg("g", {}, svg("title", {}, describeStep(step)), bars, outcome);
}

function drawSpans(axis, steps, bottom) {
  return axis.spans.map((span, at) => {
    const inside = steps.filter((step) => step.start >= span.start && step.start <= span.end);
    const applied = inside.filter((step) => step.applied);
    const name = applied.length ? stepName(applied) : inside.some((step) => step.running) ? "now" : "failed";
    const label = (x, y, text) => svg("text", { class: "soft", x, y, "text-anchor": "middle" }, text);
    const [next, middle] = [axis.spans[at + 1], span.x + span.width + axis.gap / 2];
    return [
      span.width + axis.gap > 56 && label(span.x + span.width / 2, 15, name),
      span.width > 36 && label(span.x + span.width / 2, bottom + 16, duration(span.length) + (span.squeezed ? " (squeezed)" : "")),
      next && svg("line", { class: "rule", x1: middle, x2: middle, y1: LANES.top, y2: bottom }),
      next && axis.gap > 44 && label(middle, bottom + 16, `+${duration(next.start - span.end)}`),
    ];
  });
}

function drawLanes(lanes) {
  const steps = lanes.flatMap((lane) => lane.steps);
  if (!steps.length) return html("p", { class: "soft" }, "No peer has called step yet.");
  const [axis, bottom] = [timeAxis(steps), LANES.top + lanes.length * LANES.pitch];
  const top = (at) => LANES.top + at * LANES.pitch;
  const stripes = lanes.map((_, at) => at % 2 === 0 && svg("rect", { class: "stripe", y: top(at), width: LANES.width, height: LANES.pitch }));
  const rows = lanes.map(({ peer, steps }, at) => [
    svg("text", { class: peer.blame ? `lane-name blamed ${peer.blame}` : "lane-name", x: 6, y: top(at) + 16, click: () => select(peer) },
      peer.blame ? `${SIGNS[peer.blame]} ` : "", clip(peer.label, 18)),
    ...steps.map((step) => drawStep(step, top(at), axis)),
  ]);
  return svg("svg", { class: "lanes", viewBox: `0 0 ${LANES.width} ${bottom + 22}` }, stripes, drawSpans(axis, steps, bottom), rows);
}

function timelineLegend(steps) {
  return legend([
    ...Object.entries(PHASES).filter(([phase]) => steps.some((step) => step[phase] > 1e-3))
      .map(([phase, name]) => [swatch(svg("rect", { class: phase, width: 24, height: 12 })), name]),
    steps.some((step) => step.attempts > 1) && mark("warning", "\u21bb", "tried again"),
    steps.some((step) => !step.applied && !step.running) && mark("error", "\u2715", "failed"),
    steps.some((step) => step.running) && mark("info", "\u25b6", "still running"),
    "+ is the time between rounds, which is cut out",
  ].filter(Boolean));
}

function drawTimeline(swarm) {
  const averagers = swarm.peers.flatMap((peer) => peer.averagers).sort((a, b) => b.payload_bytes - a.payload_bytes);
  const prefixes = [...new Set(averagers.map((each) => each.prefix))];
  document.getElementById("timeline").hidden = !prefixes.length;
  if (!prefixes.length) return;
  const prefix = prefixes.includes(view.prefix) ? view.prefix : prefixes[0];
  const [every, all] = [lanesOf(swarm, prefix), view.open.has("allLanes")];
  const chosen = foremost(every.map((lane) => lane.peer), all ? Infinity : LANES.limit);
  const lanes = every.filter((lane) => chosen.includes(lane.peer));
  const change = (event) => {
    view.prefix = prefixes[event.target.selectedIndex];
    drawTimeline(swarm);
  };
  const options = prefixes.map((each) => html("option", { selected: each === prefix ? "" : null }, each));
  show("timeline",
    title("Recent rounds", `of '${clip(prefix, 80)}'`,
      prefixes.length > 1 && html("select", { change, "aria-label": "Prefix" }, options),
      every.length > LANES.limit && more("allLanes", `all ${every.length}`)),
    html("div", { class: "scroll" }, drawLanes(lanes)), timelineLegend(lanes.flatMap((lane) => lane.steps)));
}
