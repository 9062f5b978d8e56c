// The peer graph. Each network has a frame: a ring while names fit, and otherwise a disc with its culprits outside.

const GRAPH_WIDTH = 620;
const RING_LIMIT = 24;
const HEIGHTS = [[5, 280], [11, 360], [RING_LIMIT, 420], [Infinity, 590]]; // by the number of peers
const MAX_NAMED = 8;
const CROWD = 30; // links of one kind, beyond which they are drawn faintly
const MAX_EDGES = 500; // of one kind; a click shows all of a peer's

// A peer that doesn't answer stands with the network of one that knows it.
function homeOf(peer) {
  return peer.network ?? [...peer.links.keys()].find((other) => other.network !== null)?.network ?? 0;
}

function frames(swarm) {
  const groups = Array.from({ length: Math.max(swarm.networks.length, 1) }, () => []);
  for (const peer of swarm.peers) groups[homeOf(peer)].push(peer);
  const columns = groups.length === 1 ? 1 : groups.length <= 4 ? 2 : 3;
  const width = (GRAPH_WIDTH - 16 * (columns - 1)) / columns;
  const height = columns > 1 ? width : HEIGHTS.find(([most]) => swarm.peers.length <= most)[1];
  return groups.map((peers, at) => ({
    peers, width, height, framed: columns > 1, x: (at % columns) * (width + 16), y: Math.floor(at / columns) * (height + 16),
  }));
}

function place({ peers, x, y, width, height, framed }) {
  const centre = [x + width / 2, y + height / 2 + (framed ? 10 : 0)];
  const reach = Math.min(width, height) / 2 - (framed ? 62 : 40);
  const put = (peer, radius, angle, rest) =>
    (peer.spot = { x: centre[0] + radius * Math.cos(angle), y: centre[1] + radius * Math.sin(angle), angle, framed, ...rest });
  if (peers.length <= (framed ? 8 : RING_LIMIT)) {
    const [radius, size] = [peers.length > 1 ? reach : 0, peers.length > 12 ? 9 : 12];
    peers.forEach((peer, at) => put(peer, radius, 2 * Math.PI * (at / peers.length - 0.25), { size, named: true }));
    return;
  }
  const named = foremost(peers.filter((peer) => peer.blame), MAX_NAMED);
  const others = peers.filter((peer) => !named.includes(peer)).sort((a, b) => b.active.length - a.active.length);
  const disc = named.length ? reach - 30 : reach + 26;
  const size = Math.min(9, (0.56 * disc) / Math.sqrt(others.length));
  const goldenAngle = Math.PI * (3 - Math.sqrt(5));
  others.forEach((peer, at) => put(peer, disc * Math.sqrt((at + 0.4) / others.length), at * goldenAngle, { size }));
  named.forEach((peer, at) => put(peer, reach, 2 * Math.PI * (at / named.length - 0.1), { size: 11, named: true, framed: true }));
}

function shapeOf(peer, size) {
  if (peer.blame) {
    const corners = peer.blame === "error" ? 8 : 3;
    const [radius, turn] = corners === 8 ? [1.3 * size, 1 / 16] : [1.6 * size, -1 / 4];
    const angles = Array.from({ length: corners }, (_, at) => 2 * Math.PI * (at / corners + turn));
    return svg("polygon", { class: "shape", points: angles.map((a) => [radius * Math.cos(a), radius * Math.sin(a)]).join(" ") });
  }
  if (peer.averagers.length || !peer.reachable) return svg("circle", { class: "shape", r: size });
  return svg("rect", { class: "shape", x: -0.9 * size, y: -0.9 * size, width: 1.8 * size, height: 1.8 * size, rx: size / 4 });
}

function nameOf(peer, { angle, size, framed }) {
  const [cos, sin, gap] = [Math.cos(angle), Math.sin(angle), size + (peer.blame ? 11 : 7)];
  const beside = !framed && Math.abs(cos) > 0.15;
  const at = beside
    ? { x: gap * cos + 2 * Math.sign(cos), y: gap * sin + 4.5, "text-anchor": cos > 0 ? "start" : "end" }
    : { y: sin < -0.1 ? -gap - 1 : gap + 10, "text-anchor": "middle" };
  return svg("text", { class: "name", ...at }, clip(peer.label, framed ? 16 : 18));
}

function drawNode(peer) {
  const { spot } = peer;
  const classes = ["node", peer.blame && `blamed ${peer.blame}`, !peer.dialable && "hollow", !peer.reachable && "silent"];
  const sign = !peer.reachable ? "?" : peer.blame && "!";
  const attributes = {
    class: classes.filter(Boolean).join(" "), transform: `translate(${spot.x} ${spot.y})`, "data-peer": peer.peer_id, "data-key": peer.peer_id,
    role: "button", tabindex: spot.named ? 0 : -1, click: () => select(peer),
    keydown: (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      select(peer);
    },
  };
  return svg("g", attributes,
    svg("title", {}, peer.label),
    svg("circle", { class: "halo", r: spot.size * (peer.blame ? 1.7 : 1.4) }),
    shapeOf(peer, spot.size),
    sign && spot.size >= 8 && svg("text", { class: "sign", y: 5, "text-anchor": "middle" }, sign),
    spot.named && nameOf(peer, spot));
}

// One path for each kind of link, since thousands of lines would make the page slow.
function drawEdges(links, kinds, limit) {
  return kinds.map((health) => {
    const all = links.filter((link) => link.health === health);
    const shown = all.filter((_, at) => at % Math.ceil(all.length / limit) === 0);
    const d = shown.map(({ ends: [a, b] }) => `M${a.spot.x} ${a.spot.y}L${b.spot.x} ${b.spot.y}`).join("");
    return d && svg("path", { class: `edge ${health}${all.length > CROWD ? " crowd" : ""}`, d });
  });
}

// A link that is nobody's fault but its own says what is wrong, off the middle, where the lines of a ring cross.
function drawMarks(swarm) {
  const single = swarm.links.filter((link) => TROUBLE.includes(link.health) && !link.ends.some((end) => end.blame && end.trouble > 2));
  return single.slice(0, MAX_NAMED).map((link) => {
    const [from, to] = link.ends.map((end) => end.spot);
    const at = { x: from.x + 0.4 * (to.x - from.x), y: from.y + 0.4 * (to.y - from.y) + 4, "text-anchor": "middle" };
    return svg("text", { class: `mark ${link.health}`, ...at }, link.health === "flaky" ? count(link.resets, "reset") : healthName(link));
  });
}

const drawnKinds = (swarm) => [...(swarm.peers.length <= 12 ? ["idle"] : []), "ok", ...TROUBLE.toReversed()];

function graphLegend(swarm) {
  const node = (peer, classes, label) =>
    [swatch(svg("g", { class: `node ${classes}`, transform: "translate(16 6)" }, shapeOf(peer, 6))), label];
  const plain = { reachable: true, averagers: [null] };
  const some = (test) => swarm.peers.some(test);
  return legend([
    some((peer) => peer.averagers.length) && node(plain, "", "averages"),
    some((peer) => peer.reachable && !peer.averagers.length) && node({ ...plain, averagers: [] }, "", "DHT only"),
    some((peer) => peer.reachable && !peer.dialable) && node(plain, "hollow", "can't be dialled"),
    some((peer) => !peer.reachable) && node(plain, "silent", "no answer"),
    ...["error", "warning"].map((blame) => some((peer) => peer.blame === blame) && node({ blame }, `blamed ${blame}`, blame)),
    ...drawnKinds(swarm)
      .filter((health) => swarm.links.some((link) => link.health === health))
      .map((health) => [swatch(svg("line", { class: `edge ${health}`, x2: 24, y1: 6, y2: 6 })), healthName({ health })]),
  ].filter(Boolean));
}

function drawGraph(swarm) {
  const all = frames(swarm);
  all.forEach(place);
  const boxes = all.filter((frame) => frame.framed).map(({ x, y, width, height }, at) => [
    svg("rect", { class: "frame", x: x + 1, y: y + 1, width: width - 2, height: height - 2, rx: 10 }),
    svg("text", { class: "soft", x: x + 12, y: y + 20 }, `Network ${at + 1}: ${count(swarm.networks[at].length, "peer")}`),
  ]);
  const nodes = swarm.peers.toSorted((a, b) => !!a.blame - !!b.blame).map(drawNode);
  const edges = svg("g", { class: "edges" }, drawEdges(swarm.links, drawnKinds(swarm), MAX_EDGES), drawMarks(swarm));
  const viewBox = `0 0 ${GRAPH_WIDTH} ${all.at(-1).y + all.at(-1).height}`;
  show("graph", title("Peer graph", "click a peer for its details"),
    svg("svg", { class: "drawing", viewBox }, boxes, edges, svg("g", { id: "near" }), nodes), graphLegend(swarm));
}

function focusGraph(swarm, peer) {
  document.querySelector("#graph .drawing").classList.toggle("focused", !!peer);
  show("near", drawEdges(peer?.active ?? [], drawnKinds(swarm), 1e6));
  for (const node of document.querySelectorAll("#graph [data-peer]")) {
    node.classList.toggle("selected", node.dataset.peer === peer?.peer_id);
  }
}
