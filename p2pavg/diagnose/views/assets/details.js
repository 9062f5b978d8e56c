// One peer's details, and the table of all of them.

const MAX_ROWS = 500;

const facts = (entries) =>
  html("dl", {}, entries.filter(([, value]) => value).map(([name, value]) => [html("dt", { "data-key": name }, name), html("dd", { "data-key": name }, value)]));

function offset(peer) {
  if (peer.clock_offset === null) return "";
  if (Math.abs(peer.clock_offset) < 0.05 + peer.clock_error) return "agrees";
  return `${duration(Math.abs(peer.clock_offset))} ${peer.clock_offset > 0 ? "ahead" : "behind"}`;
}

function doing(averager) {
  if (averager.current) return `${averager.current.allreduce ? "averaging" : "waiting"} for ${duration(stepSeconds(averager.current))}`;
  if (averager.trainer) return `epoch ${averager.trainer.epoch}`;
  const last = averager.steps.findLast((step) => step.applied);
  return last ? `after round ${last.number}` : "no round yet";
}

function hostFacts(swarm, peer) {
  const [first, now] = [peer.usage[0], peer.usage.at(-1)];
  const earlier = (text) => (first === now ? "" : ` (${text}, ${duration(first.ago)} ago)`);
  const seeds = peer.initial_peers.map((seed) => `${seed.address}: ${seed.detail || "connected"}`);
  return facts([
    ["Id", peer.peer_id],
    ["No answer", peer.error],
    ["Addresses", peer.addresses.join("\n") || (peer.listens ? "none: it can't be dialled" : "none: it is a client")],
    ["Dial-back", peer.dial_back_failure],
    ["Asked through", swarm.byId.get(peer.via)?.label],
    ["Network", swarm.networks.length > 1 && peer.network !== null && `${peer.network + 1} of ${swarm.networks.length}`],
    ["Release", peer.reachable && `${peer.version}, ${peer.has_key ? "with" : "without"} a swarm key`],
    ["Running for", peer.uptime !== null && duration(peer.uptime)],
    ["Clock", offset(peer)],
    ["Memory", now && scaled(now.memory, "B") + earlier(scaled(first.memory, "B"))],
    ["Descriptors", now && `${now.descriptors} of ${peer.max_descriptors}${earlier(first.descriptors)}`],
    ["Stalls", peer.stalls.map((stall) => `${duration(stall.seconds)}, ${duration(stall.ago)} ago`).join("\n")],
    ["Initial peers", seeds.join("\n")],
  ]);
}

function trainerFacts(trainer) {
  const pace = trainer.usual_step ? `; one takes ${duration(trainer.usual_step)}` : "";
  return [
    ["Trainer", `${trainer.optimizer}, at epoch ${trainer.epoch} and step ${trainer.global_step}`],
    ["Last step", trainer.stepped_ago === null ? "none yet" : `${duration(trainer.stepped_ago)} ago${pace}`],
    ["Longest pause", trainer.longest_pause && duration(trainer.longest_pause)],
    ["Raised", trainer.error],
    ["Metrics", Object.entries(trainer.metrics).map(([name, value]) => `${name}: ${figure(value)}`).join("\n")],
  ];
}

function averagerFacts(swarm, averager) {
  const last = averager.steps.at(-1);
  return [html("h3", {}, `Prefix '${averager.prefix}'`), facts([
    ["Now", doing(averager)],
    ["Because", averager.explanation],
    ...(averager.trainer ? trainerFacts(averager.trainer) : []),
    ["Tensors", `${averager.tensors}, ${scaled(averager.payload_bytes, "B")} on the wire, schema ${averager.schema.slice(0, 8)}`],
    ["Mode", `${averager.mode}, with ${averager.kernel} kernels`],
    ["Coordinator", swarm.byId.get(averager.coordinator)?.label],
    ["Digest", averager.replica && `${averager.replica.digest.slice(0, 8)}, before its last round`],
    ["Last round", last && describeStep(last)],
  ])];
}

function linkRows(peer) {
  const order = [...TROUBLE, "ok"];
  const links = [...peer.links].filter(([, link]) => link.health !== "idle");
  links.sort(([, a], [, b]) => order.indexOf(a.health) - order.indexOf(b.health));
  return links.map(([other, link]) =>
    keyedRow(other.peer_id, [peerButton(other), html("span", { class: `toned clip ${link.health}` }, healthName(link)), describeWay(link, peer)]));
}

function drawDetails(swarm, peer) {
  document.getElementById("details").hidden = !peer;
  if (!peer) return;
  const findings = swarm.findings.filter((finding) => finding.peers.includes(peer.peer_id));
  show("details",
    title(peer.label, "", html("button", { class: "plain", click: () => select(null) }, "Close")),
    findings.map((each) => html("p", { class: `toned ${each.severity}` }, `${SIGNS[each.severity]} ${each.message}`)),
    hostFacts(swarm, peer),
    peer.averagers.map((averager) => averagerFacts(swarm, averager)),
    html("h3", {}, `${count(peer.active.length, "link")} in use, ${peer.links.size - peer.active.length} idle`),
    peer.active.length > 0 && table(["To", "Health", ""], linkRows(peer)));
}

function peerRow(peer) {
  const [now, rtts] = [peer.usage.at(-1), peer.active.map((link) => link.rtt).filter((rtt) => rtt !== null)];
  const activity = peer.averagers.map((each) => `${clip(each.prefix, 24)}: ${doing(each)}`).slice(0, 2).join("; ");
  return keyedRow(peer.peer_id, [
    peerButton(peer),
    peer.addresses[0] ?? (peer.listens ? "behind NAT" : "client"),
    `${peer.active.length}${peer.trouble ? ` (${peer.trouble} bad)` : ""}`,
    rtts.length > 0 && duration(median(rtts)),
    offset(peer),
    now && scaled(now.memory, "B"),
    now?.descriptors,
    peer.version,
    peer.reachable ? activity || "DHT only" : "no answer",
  ]);
}

function drawPeers(swarm) {
  const wanted = document.getElementById("filter").value.toLowerCase();
  const matches = swarm.peers.filter((peer) => [peer.label, peer.peer_id, ...peer.addresses].join(" ").toLowerCase().includes(wanted));
  const rows = matches.toSorted((a, b) => !a.blame - !b.blame).slice(0, MAX_ROWS).map(peerRow);
  show("rows", table(["Name", "Address", "Links", "Round trip", "Clock", "Memory", "Descriptors", "Release", "Doing"], rows),
    matches.length > MAX_ROWS && html("p", { class: "soft" }, `The filter finds the other ${matches.length - MAX_ROWS}.`));
}
