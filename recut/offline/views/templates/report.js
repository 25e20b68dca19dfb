"use strict";
const MAX_SHOWN = 500;
const byId = (id) => document.getElementById(id);
const rows = JSON.parse(byId("rows").textContent);
const haystacks = rows.map((row) => row.join(" ").toLowerCase());

function addCell(line, text, detail) {
  const cell = line.insertCell();
  cell.appendChild(document.createElement("span")).textContent = text;
  if (detail) cell.appendChild(document.createElement("small")).textContent = detail;
  return cell;
}

// A tensor's exact name comes first, since "mm" is also part of "mm_1".
function search() {
  const query = byId("search").value.trim();
  const words = query.toLowerCase().split(/\s+/);
  const found = rows.filter((_, at) => words.every((word) => haystacks[at].includes(word)));
  found.sort((a, b) => (b[0] === query) - (a[0] === query));
  byId("tensors").replaceChildren();
  for (const [name, decision, size, module, type, op, reason, source] of found.slice(0, MAX_SHOWN)) {
    const line = byId("tensors").insertRow();
    addCell(line, name, module || "(root)").title = op;
    addCell(line, decision).firstChild.className = decision;
    addCell(line, size, type);
    addCell(line, reason, source.split(/[\\/]/).slice(-2).join("/")).title = source;
  }
  const cut = found.length > MAX_SHOWN ? `; the first ${MAX_SHOWN} are shown` : "";
  byId("count").textContent = `${found.length} of ${rows.length} tensors${cut}`;
}

// A graph can be wider than its pane, so the view begins at its first tensor.
function showBlock() {
  const pane = byId("graphs");
  [...pane.children].forEach((graph, at) => (graph.hidden = at !== byId("block").selectedIndex));
  const first = pane.querySelector(":scope > :not([hidden]) .node");
  const middle = (element) => element.getBoundingClientRect().x + element.getBoundingClientRect().width / 2;
  if (first) pane.scrollTo(pane.scrollLeft + middle(first) - middle(pane), 0);
}

byId("search").addEventListener("input", search);
byId("block").addEventListener("change", showBlock);
byId("graphs").addEventListener("click", ({ target }) => {
  const node = target.closest(".node");
  if (node) {
    byId("search").value = node.dataset.name;
    search();
  }
});
showBlock();
search();
