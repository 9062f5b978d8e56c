// The summary and the findings, and what ties the views together.

const MAX_FINDINGS = 5; // before the rest fold away
const MAX_CHIPS = 8;
const SLOW_ANSWER = 4; // seconds after which the page says that it is stale, though it waits on
const LONGEST_ANSWER = 60;
const LONGEST_CRAWL = 90; // and the rest after it, beyond twice what the last one took

function drawSummary(swarm) {
  const [tone, verdict] = view.stale ? ["warning", "Stale"] : [swarm.tone, swarm.verdict];
  const run = swarm.runs.find((each) => each.peers.length);
  const worst = swarm.runs.length > 0 && swarm.findings.find((each) => each.severity !== "info");
  document.title = [verdict, run && !view.stale && `epoch ${run.epoch}`, "p2pavg"].filter(Boolean).join(" \u00b7 ");
  show("summary",
    html("h1", { class: tone }, `${SIGNS[tone]} ${verdict}`),
    html("span", {}, swarm.scope),
    html("span", { class: "stamp soft" }, `p2pavg ${swarm.version} \u00b7 ${moment(swarm.time)}${swarm.refresh && !view.stale ? " \u00b7 live" : ""}`),
    // A run's card may fill the screen, and the worst finding must not be lost below it.
    worst && html("a", { class: worst.severity, href: "#findings" }, worst.message));
  document.body.classList.toggle("stale", !!view.stale);
  document.getElementById("stale").hidden = !view.stale;
  show("stale", view.stale && `Stale: ${view.stale}. This is the swarm as of ${moment(swarm.time)}.`);
}

function drawFinding(swarm, finding) {
  const peers = finding.peers.map((id) => swarm.byId.get(id)).filter(Boolean);
  const chips = peers.slice(0, MAX_CHIPS).map((peer) => peerButton(peer));
  // Advice is the one text that quotes no peer, so its backticks can mark commands.
  const advice = finding.advice.split("`").map((part, at) => (at % 2 ? html("code", {}, part) : part));
  return html("article", { class: `card finding ${finding.severity}`, "data-kind": finding.kind, "data-key": `${finding.kind} ${finding.peers[0]}` },
    html("h2", {}, html("span", { class: "badge" }, `${SIGNS[finding.severity]} ${finding.severity}`), finding.message),
    html("div", {}, html("ul", {}, finding.evidence.map((line) => html("li", {}, line))),
      chips.length > 0 && html("div", { class: "chips" }, chips, peers.length > MAX_CHIPS && `and ${peers.length - MAX_CHIPS} more`)),
    html("p", {}, html("b", {}, "What to do. "), advice));
}

function drawFindings(swarm) {
  const [total, all] = [swarm.findings.length, view.open.has("allFindings")];
  const shown = swarm.findings.slice(0, all ? total : MAX_FINDINGS);
  const untested = !swarm.probed && [" ", html("code", {}, "p2pavg diagnose --probe"), " tests each link's reach and speed."];
  show("findings",
    shown.map((finding) => drawFinding(swarm, finding)),
    total > MAX_FINDINGS && html("div", {}, more("allFindings", `all ${total} findings`)),
    !total && html("p", { class: `card finding ${swarm.tone}` }, swarm.tone === "ok" ? html("span", {}, "Nothing is wrong.", untested) : "No fault was found, but no trainer is stepping."));
}

function drawSelection() {
  const peer = view.swarm.byId.get(view.selected);
  drawDetails(view.swarm, peer);
  focusGraph(view.swarm, peer);
}

// The focus follows into the details, and back to where it came from.
function select(peer) {
  const details = document.getElementById("details");
  if (peer && !details.contains(document.activeElement)) view.opener = document.activeElement;
  const closing = !peer && !details.hidden;
  view.selected = peer?.peer_id;
  drawSelection();
  (peer ? details : closing ? view.opener : null)?.focus({ preventScroll: true });
}

function draw() {
  const { swarm } = view;
  for (const drawView of [drawSummary, drawRuns, drawFindings, drawDeparted, drawGraph, drawMatrix, drawTimeline, drawPeers]) drawView(swarm);
  document.querySelector(".pair").hidden = swarm.peers.length < 2;
  document.getElementById("peers").hidden = !swarm.peers.length;
  drawSelection();
}

function setStale(why) {
  view.stale = why;
  drawSummary(view.swarm);
}

// A frozen server accepts the connection and never answers, and one whose crawl is stuck answers with old news.
async function refresh(last = { text: null, time: Date.now() }) {
  const watchdog = setTimeout(() => setStale("the server doesn't answer"), SLOW_ANSWER * 1000);
  try {
    const response = await fetch(`page.json${location.search}`, { signal: AbortSignal.timeout(LONGEST_ANSWER * 1000) });
    if (!response.ok) throw new Error(`the server answered ${response.status}`);
    clearTimeout(watchdog);
    const text = await response.text();
    if (text !== last.text) {
      last = { text, time: Date.now() };
      view.swarm = index(JSON.parse(text));
      draw();
    }
    const overdue = (Date.now() - last.time) / 1000 > 2 * (view.swarm.refresh + view.swarm.seconds) + LONGEST_CRAWL;
    setStale(overdue ? "the server has no newer diagnosis" : null);
  } catch (error) {
    setStale(error.name === "Error" ? error.message : "the server doesn't answer");
  }
  clearTimeout(watchdog);
  setTimeout(refresh, view.swarm.refresh * 1000, last);
}

view.swarm = index(JSON.parse(document.getElementById("data").textContent));
draw();
document.getElementById("filter").addEventListener("input", () => drawPeers(view.swarm));
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") select(null);
});
if (view.swarm.refresh) setTimeout(refresh, view.swarm.refresh * 1000);
