// A block's graph, laid out by dagre and drawn as SVG.
const [NODE_WIDTH, NODE_HEIGHT, NODE_LETTERS] = [168, 36, 24];
const LEAST_FIRST_ZOOM = 0.75; // any smaller, and the text cannot be read
const byValue = new Map(tensors.map((tensor) => [tensor.value, tensor]));
const drawn = { width: 0, height: 0, zoom: 1, nodes: [] };

function addShape(parent, tag, attributes, text = "") {
  const shape = parent.appendChild(document.createElementNS(byId("graph").namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
  shape.textContent = text;
  return shape;
}

function layOut(block) {
  const graph = new dagre.graphlib.Graph().setGraph({ nodesep: 14, ranksep: 16, edgesep: 8, marginx: 10, marginy: 10 });
  for (const value of [...block.inputs, ...block.nodes]) graph.setNode(`${value}`, { width: NODE_WIDTH, height: NODE_HEIGHT });
  for (const [read, value] of block.edges) graph.setEdge(`${read}`, `${value}`, {});
  dagre.layout(graph);
  return graph;
}

function addNode(tensor, { x, y }, isInput) {
  const shorten = (text) => (text.length > NODE_LETTERS ? `${text.slice(0, NODE_LETTERS - 1)}…` : text);
  const words = `${tensor.name} is ${tensor.decision}: ${tensor.reason}\n${tensor.type} in ${tensor.module}\n${tensor.source}`;
  const module = tensor.module.split(".").slice(/\.\d+$/.test(tensor.module) ? -2 : -1).join(".");
  const kind = `node ${tensor.decision}${isInput ? " input" : ""}`;
  const node = addShape(byId("graph"), "g", { class: kind, transform: `translate(${x} ${y})`, role: "button", tabindex: -1 });
  node.dataset.name = tensor.name;
  addShape(node, "title", {}, words);
  addShape(node, "rect", { x: -NODE_WIDTH / 2, y: -NODE_HEIGHT / 2, width: NODE_WIDTH, height: NODE_HEIGHT, rx: 5 });
  addShape(node, "text", { y: -3 }, shorten(tensor.op.split("::").at(-1)));
  addShape(node, "text", { y: 12, class: "size" }, shorten(`${tensor.size} · ${module}`));
  return node;
}

// Sets the scale, and keeps what was in the middle of the pane's top edge there.
function zoomTo(zoom) {
  const pane = byId("graph-pane");
  const [middle, top] = [(pane.scrollLeft + pane.clientWidth / 2) / drawn.zoom, pane.scrollTop / drawn.zoom];
  drawn.zoom = Math.max(0.1, Math.min(zoom, 2));
  Object.assign(byId("graph").style, { width: `${drawn.width * drawn.zoom}px`, height: `${drawn.height * drawn.zoom}px` });
  pane.scrollTo(middle * drawn.zoom - pane.clientWidth / 2, top * drawn.zoom);
}

// A graph can be much larger than its pane, so the view opens on the paneful of its upper part that holds most nodes.
function openOnContent(places) {
  const pane = byId("graph-pane");
  const [across, down] = [pane.clientWidth / drawn.zoom, pane.clientHeight / drawn.zoom];
  const upper = places.filter(({ y }) => y < down);
  const seen = ({ x }) => upper.filter((other) => Math.abs(other.x - x) < (across - NODE_WIDTH) / 2 + 1);
  const most = upper.map(seen).reduce((best, some) => (some.length > best.length ? some : best), []).map(({ x }) => x);
  pane.scrollTo(((Math.min(...most) + Math.max(...most) - across) / 2) * drawn.zoom, 0);
}

function showBlock() {
  const block = data.blocks[byId("block").selectedIndex];
  const notes = [block ? "Choose a tensor for its reason and its source line. A dashed one comes from outside." : "Forward computes nothing."];
  if (block?.left_out) notes.push(`${block.left_out} more tensors follow, which the DOT export has.`);
  if (data.moreBlocks) notes.push(`${data.moreBlocks} more distinct blocks are in the DOT export.`);
  byId("graph-note").textContent = notes.join(" ");
  byId("graph-readout").textContent = "";
  if (!block) return;
  const graph = layOut(block);
  byId("graph").replaceChildren();
  for (const edge of graph.edges()) {
    addShape(byId("graph"), "polyline", { class: "edge", points: graph.edge(edge).points.map(({ x, y }) => `${x},${y}`).join(" ") });
  }
  const placed = graph.nodes().map((key) => ({ value: Number(key), ...graph.node(key) }));
  placed.sort((a, b) => a.y - b.y || a.x - b.x);
  drawn.nodes = placed.map((place) => addNode(byValue.get(place.value), place, block.inputs.includes(place.value)));
  drawn.nodes[0].tabIndex = 0;
  Object.assign(drawn, { width: graph.graph().width, height: graph.graph().height });
  byId("graph").setAttribute("viewBox", `0 0 ${drawn.width} ${drawn.height}`);
  zoomTo(Math.max(LEAST_FIRST_ZOOM, Math.min(1, byId("graph-pane").clientWidth / drawn.width)));
  openOnContent(placed);
}

function explain(node) {
  byId("graph-readout").textContent = node.querySelector("title").textContent;
  findTensors(node.dataset.name);
}

// The graph is one stop for the Tab key, and the arrow keys move within it.
byId("graph").addEventListener("keydown", (event) => {
  const at = drawn.nodes.indexOf(event.target);
  const next = { ArrowUp: at - 1, ArrowLeft: at - 1, ArrowDown: at + 1, ArrowRight: at + 1, Home: 0, End: drawn.nodes.length - 1 }[event.key];
  if (next !== undefined) drawn.nodes[next]?.focus();
  else if (event.key === "Enter" || event.key === " ") explain(event.target);
  else return;
  event.preventDefault();
});
byId("graph-pane").addEventListener("focusin", ({ target }) => {
  if (drawn.nodes.includes(target)) drawn.nodes.forEach((node) => (node.tabIndex = node === target ? 0 : -1));
});
byId("graph").addEventListener("click", ({ target }) => {
  const node = target.closest(".node");
  if (node) explain(node);
});
byId("zoom-in").addEventListener("click", () => zoomTo(drawn.zoom * 1.25));
byId("zoom-out").addEventListener("click", () => zoomTo(drawn.zoom / 1.25));
byId("block").append(...data.blocks.map((block) => new Option(block.title)));
byId("block").addEventListener("change", showBlock);
showBlock();
