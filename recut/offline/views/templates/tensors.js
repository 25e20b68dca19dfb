// The table of tensors: its search, its order and its rows. A dump's text only ever becomes `textContent`.
const PAGE_ROWS = 300;
const tensors = data.tensors.map(([value, name, path, op, source, bytes, size, type, decision, reason, kind, share]) => {
  const [module, atPeak] = [path || "(root)", kind && `at the peak, among the ${kind}`];
  const words = [name, module, op, decision, size, type, atPeak, reason, source].join(" ").toLowerCase();
  return { value, name, module, op, decision, bytes, size, type, atPeak, share, reason, source, words };
});
const collator = new Intl.Collator("en", { numeric: true });
const table = { key: "bytes", descending: true, limit: PAGE_ROWS };

// A glob as `recut inspect` reads it: *, ?, [abc], [!abc], and folded blocks such as {1-3,5}.
function globPattern(glob) {
  return glob.replace(/\*+|\[!?[^\]]+\]|\{\d+(-\d+)?(,\d+(-\d+)?)*\}|[^\w]/g, (part) => {
    if (part[0] === "*") return ".*";
    if (part === "?") return ".";
    if (part.length === 1) return `\\${part}`;
    if (part[0] === "[") return part.replace(/[\\^]/g, "\\$&").replace("[!", "[^");
    const runs = part.slice(1, -1).split(",").map((run) => run.split("-").map(Number));
    const numbers = new Set(tensors.flatMap((tensor) => `${tensor.module} ${tensor.name}`.match(/\d+/g) ?? []));
    return `(?:${[...numbers].filter((key) => runs.some((run) => run[0] <= key && key <= run.at(-1))).join("|") || "(?!)"})`;
  });
}

// A word is looked for anywhere in a row. A glob must match a tensor's name, its op, or whole steps of its module's path.
function matcher(word) {
  if (/^share:\d+$/.test(word)) return (tensor) => `share:${tensor.share}` === word;
  const asText = (tensor) => tensor.words.includes(word);
  const isPath = /\.\d+$/.test(word) && tensors.some((tensor) => `.${tensor.module}.`.toLowerCase().includes(`.${word}.`));
  if (!/[*?[{]/.test(word) && !isPath) return asText;
  try {
    const pattern = globPattern(word);
    const [whole, steps] = [new RegExp(`^${pattern}$`, "i"), new RegExp(`\\.${pattern}\\.`, "i")];
    const asGlob = (tensor) => whole.test(tensor.name) || whole.test(tensor.op) || steps.test(`.${tensor.module}.`);
    return isPath ? asGlob : (tensor) => asGlob(tensor) || asText(tensor); // layers.1 is not layers.12
  } catch {
    return asText; // a range such as [z-a]
  }
}

function addCell(line, text, detail) {
  const cell = line.insertCell();
  cell.appendChild(document.createElement("span")).textContent = text;
  if (detail) cell.appendChild(document.createElement("small")).textContent = detail;
  return cell;
}

function addRow(tensor) {
  const line = byId("tensors").insertRow();
  addCell(line, tensor.name, tensor.op);
  addCell(line, tensor.size, tensor.type).className = "number";
  addCell(line, tensor.decision, tensor.atPeak).firstChild.className = tensor.decision;
  addCell(line, tensor.module);
  addCell(line, tensor.reason, tensor.source.split(/[\\/]/).slice(-2).join("/")).title = tensor.source;
}

// A tensor's exact name comes first, since "mm" is also part of "mm_1".
function showTensors() {
  const query = byId("search").value.trim();
  const matchers = query.toLowerCase().split(/\s+/).map(matcher);
  const found = tensors.filter((tensor) => matchers.every((matches) => matches(tensor)));
  const { key, descending, limit } = table;
  const compare = key === "bytes" ? (a, b) => a - b : collator.compare;
  const inOrder = (a, b) => (descending ? compare(b[key], a[key]) : compare(a[key], b[key]));
  found.sort((a, b) => (b.name === query) - (a.name === query) || inOrder(a, b));
  byId("tensors").replaceChildren();
  found.slice(0, limit).forEach(addRow);
  byId("more").hidden = found.length <= limit;
  const cut = found.length > limit ? `; the first ${limit} are shown` : "";
  byId("count").textContent = `${found.length} of ${tensors.length} tensors${cut}`;
  for (const header of document.querySelectorAll("th[data-key]")) {
    header.ariaSort = header.dataset.key !== key ? null : descending ? "descending" : "ascending";
  }
}

function showFromTheTop() {
  table.limit = PAGE_ROWS;
  showTensors();
  byId("tensor-pane").scrollTop = 0;
}

function findTensors(query) {
  byId("search").value = query;
  showFromTheTop();
}

byId("search").addEventListener("input", showFromTheTop);
byId("more").addEventListener("click", () => {
  table.limit += PAGE_ROWS;
  showTensors();
  byId("tensor-pane").focus({ preventScroll: true });
});
for (const header of document.querySelectorAll("th[data-key]")) {
  header.firstChild.addEventListener("click", () => {
    const { key } = header.dataset;
    Object.assign(table, { key, descending: key === table.key ? !table.descending : key === "bytes" });
    showFromTheTop();
  });
}
for (const button of document.querySelectorAll("button.module")) {
  button.addEventListener("click", () => {
    findTensors(`share:${button.dataset.share}`);
    byId("search").focus();
    byId("tensor-pane").scrollIntoView({ block: "nearest" });
  });
}
showTensors();
