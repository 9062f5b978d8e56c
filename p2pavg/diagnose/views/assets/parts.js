"use strict";
// What the views share. Strings become text nodes and attribute values, and are never parsed as markup.

const TROUBLE = ["down", "one_way", "flaky", "slow"];
const SIGNS = { error: "\u2716", warning: "\u25b2", info: "\u25cf", ok: "\u2714" };
const view = { swarm: null, selected: null, opener: null, prefix: null, stale: null, range: Infinity, open: new Set(), choices: new Map() };

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") (element.handlers ??= {})[`on${name}`] = element[`on${name}`] = value;
    else if (value !== null) element.setAttribute(name, value);
  }
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// A view is drawn afresh, and then only its differences go into the page. So focus, scrolling and selected text stay.
const show = (id, ...children) => patchChildren(document.getElementById(id), html("div", {}, ...children));

function isSelected(node) {
  const selection = getSelection();
  return selection.rangeCount > 0 && !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
}

function keyed(nodes) {
  const seen = new Map();
  return new Map([...nodes].map((node) => {
    const name = `${node.nodeName} ${node.getAttribute?.("data-key") ?? node.classList?.[0] ?? ""}`;
    seen.set(name, (seen.get(name) ?? 0) + 1);
    return [`${name} ${seen.get(name)}`, node];
  }));
}

function patchChildren(parent, model) {
  const [old, wanted] = [keyed(parent.childNodes), keyed(model.childNodes)];
  for (const [key, node] of old) if (!wanted.has(key)) node.remove();
  let next = parent.firstChild;
  for (const [key, fresh] of wanted) {
    const node = old.get(key);
    // Moving a node would lose the focus or the selection in it, so those before it make way.
    if (node?.parentNode === parent && node !== next && (node.contains(document.activeElement) || isSelected(node))) {
      while (next !== node) (next = next.nextSibling).previousSibling.remove();
    }
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node ?? fresh, next);
    if (node) patch(node, fresh);
  }
}

function patch(node, model) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== model.data && !isSelected(node)) node.data = model.data;
    return;
  }
  for (const { name } of [...node.attributes]) if (!model.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of model.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  for (const name of Object.keys(node.handlers ?? {})) node[name] = null;
  Object.assign(node, model.handlers, { handlers: model.handlers });
  if (!node.classList.contains("plot")) patchChildren(node, model); // uPlot owns what is in there
}

const short = (value) => String(value >= 9.95 ? Math.round(value) : Number(value.toFixed(1)));
const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
// In the middle, since names tend to differ at one end: the host's number, or the process's.
const clip = (text, length) =>
  text.length > length ? `${text.slice(0, Math.ceil(0.6 * length))}\u2026${text.slice(Math.ceil(0.6 * length) + 1 - length)}` : text;
const median = (values) => values.toSorted((a, b) => a - b)[values.length >> 1];
const stepSeconds = (step) => step.untriggered + step.matchmaking + step.allreduce + step.commit;

function duration(seconds) {
  if (seconds < 0.9995) return `${short(seconds * 1e3)} ms`;
  if (seconds < 120) return `${short(seconds)} s`;
  if (seconds < 7200) return `${short(seconds / 60)} min`;
  return seconds < 172800 ? `${short(seconds / 3600)} h` : `${short(seconds / 86400)} days`;
}

const CLOCK = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const moment = (time) => CLOCK.format(Math.max(time, 0) * 1000);
const percent = (fraction) => (fraction === null ? "" : `${short(100 * fraction)}%`);

function figure(value) {
  if (value === null) return "not finite";
  const size = Math.abs(value);
  if (size >= 1e12 || (size > 0 && size < 1e-3)) return value.toExponential(2);
  return size >= 1000 ? WHOLE.format(value) : String(Number(value.toPrecision(4)));
}

function scaled(value, unit) {
  const power = Math.min(4, Math.max(0, Math.floor(Math.log10(value * 1.0005) / 3)));
  return `${short(value / 1000 ** power)} ${["", "k", "M", "G", "T"][power]}${unit}`;
}

function index(data) {
  const peers = data.peers.map((peer, at) => ({
    ...peer, at, label: data.labels[at], blame: data.culprits[peer.peer_id], links: new Map(), network: null,
  }));
  const byId = new Map(peers.map((peer) => [peer.peer_id, peer]));
  data.networks.forEach((members, at) => members.forEach((id) => (byId.get(id).network = at)));
  const links = data.links.map(([a, b, health, route, ...ways]) => {
    const rtts = ways.map((way) => way.rtt).filter((rtt) => rtt !== undefined);
    const resets = Math.max(...ways.map((way) => way.resets ?? 0));
    return { ends: [peers[a], peers[b]], health, route, ways, resets, rtt: rtts.length ? Math.min(...rtts) : null };
  });
  for (const link of links) link.ends.forEach((end, at) => end.links.set(link.ends[1 - at], link));
  for (const peer of peers) {
    peer.active = [...peer.links.values()].filter((link) => link.health !== "idle");
    peer.trouble = peer.active.filter((link) => TROUBLE.includes(link.health)).length;
  }
  return { ...data, peers, links, byId };
}

const wayFrom = (link, peer) => link.ways[link.ends.indexOf(peer)];

// The peers that most need a look, in their usual order.
function foremost(peers, limit) {
  const rank = (peer) => (peer.blame === "error") * 4e6 + !!peer.blame * 2e6 + !!peer.averagers.length * 1e6 + peer.trouble * 2e3 + peer.active.length;
  return peers.toSorted((a, b) => rank(b) - rank(a)).slice(0, limit).sort((a, b) => a.at - b.at);
}

function describeWay(link, from) {
  const way = wayFrom(link, from);
  const figures = [
    link.route !== "direct" && link.route,
    link.resets && count(link.resets, "reset"),
    link.rtt !== null && `${duration(link.rtt)} a round trip`,
    way.rate !== undefined && scaled(way.rate * 8, "bit/s"),
  ];
  return [way.problem, ...figures].filter(Boolean).join(", ");
}

const healthName = (link) => link.health.replace("_", " ");

function peerButton(peer, length = 40) {
  const attributes = { class: peer.blame ? `clip toned ${peer.blame}` : "clip", "data-key": peer.peer_id, title: peer.label, click: () => select(peer) };
  return html("button", attributes, peer.blame ? `${SIGNS[peer.blame]} ` : "", clip(peer.label, length));
}

const title = (heading, note, ...controls) =>
  html("div", { class: "title" }, html("h2", {}, heading), html("span", { class: "soft" }, note), controls);
const heading = (text, note, control) => html("div", { class: "title" }, html("h3", {}, text), html("span", { class: "soft" }, note), control);
const bar = (fraction, largest) => [html("meter", { value: fraction / largest || 0, "aria-hidden": true }), percent(fraction)];
const legend = (entries) => html("div", { class: "legend" }, entries.map((entry) => html("span", {}, entry)));
const mark = (tone, sign, meaning) => [html("span", { class: `toned ${tone}` }, sign), meaning];
const swatch = (...shapes) => svg("svg", { width: 24, height: 12 }, shapes);
// A row's `key` keeps it the same row when others come and go.
const keyedRow = (key, cells) => Object.assign(cells, { key });
// On a narrow screen, one that stacks has each header beside its cell.
const table = (headers, rows, kind = "list stacks") =>
  html("table", { class: kind },
    html("thead", {}, html("tr", {}, headers.map((header) => html("th", {}, header)))),
    html("tbody", {}, rows.map((cells) => html("tr", { "data-key": cells.key ?? null },
      cells.map((cell, at) => html("td", { "data-header": headers[at] || null }, cell))))));

function toggle(option, label) {
  const click = () => {
    if (!view.open.delete(option)) view.open.add(option);
    draw();
  };
  return html("button", { class: "plain", "aria-expanded": view.open.has(option), click }, label);
}

const more = (option, all) => toggle(option, view.open.has(option) ? "Show fewer" : `Show ${all}`);
