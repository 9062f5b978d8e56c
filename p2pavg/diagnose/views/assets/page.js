// The summary and the findings, and what ties the views together.

const MAX_FINDINGS = 5; // before the rest fold away
const MAX_CHIPS = 8;

function drawSummary(swarm, problem) {
  const tone = ["error", "warning"].find((each) => swarm.findings.some((finding) => finding.severity === each)) ?? "ok";
  const when = new Date(swarm.time * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
  document.title = `${swarm.verdict} \u00b7 p2pavg`;
  show("summary",
    html("h1", { class: tone }, `${SIGNS[tone]} ${swarm.verdict}`),
    html("span", {}, swarm.scope),
    html("span", { class: "stamp soft" }, `p2pavg ${swarm.version} \u00b7 ${when}${swarm.refresh && !problem ? " \u00b7 live" : ""}`),
    problem && html("span", { class: "toned error", role: "alert" }, `Not updating: ${problem}`));
}

function drawFinding(swarm, finding) {
  const peers = finding.peers.map((id) => swarm.byId.get(id)).filter(Boolean);
  const chips = peers.slice(0, MAX_CHIPS).map((peer) => peerButton(peer));
  // Advice is the one text that quotes no peer, so its backticks can mark commands.
  const advice = finding.advice.split("`").map((part, at) => (at % 2 ? html("code", {}, part) : part));
  return html("article", { class: `card finding ${finding.severity}`, "data-kind": finding.kind },
    html("h2", {}, html("span", { class: "badge" }, `${SIGNS[finding.severity]} ${finding.severity}`), finding.message),
    html("div", {}, html("ul", {}, finding.evidence.map((line) => html("li", {}, line))),
      chips.length > 0 && html("div", { class: "chips" }, chips, peers.length > MAX_CHIPS && `and ${peers.length - MAX_CHIPS} more`)),
    html("p", {}, html("b", {}, "What to do. "), advice));
}

function drawFindings(swarm) {
  const total = swarm.findings.length;
  const shown = swarm.findings.slice(0, view.allFindings ? total : MAX_FINDINGS);
  const untested = swarm.probed ? "" : " Add --probe to test each link's reach and speed.";
  show("findings",
    shown.map((finding) => drawFinding(swarm, finding)),
    total > MAX_FINDINGS && html("div", {}, toggle("allFindings", view.allFindings ? "Show fewer" : `Show all ${total} findings`)),
    !total && html("p", { class: "card finding ok" }, `Nothing is wrong.${untested}`));
}

function select(peer) {
  view.selected = peer?.peer_id;
  drawDetails(view.swarm, peer);
  focusGraph(view.swarm, peer);
}

function draw() {
  const { swarm } = view;
  drawSummary(swarm);
  for (const drawView of [drawFindings, drawGraph, drawMatrix, drawTimeline, drawPeers]) drawView(swarm);
  for (const part of document.querySelectorAll(".pair, #peers")) part.hidden = !swarm.peers.length;
  select(swarm.byId.get(view.selected));
}

async function refresh() {
  try {
    const response = await fetch("page.json");
    if (!response.ok) throw new Error(`the server answered ${response.status}`);
    view.swarm = index(await response.json());
    draw();
  } catch (error) {
    drawSummary(view.swarm, error.message);
  }
  setTimeout(refresh, view.swarm.refresh * 1000);
}

view.swarm = index(JSON.parse(document.getElementById("data").textContent));
draw();
document.getElementById("filter").addEventListener("input", () => drawPeers(view.swarm));
document.addEventListener("keydown", (event) => event.key === "Escape" && select(null));
if (view.swarm.refresh) setTimeout(refresh, view.swarm.refresh * 1000);
