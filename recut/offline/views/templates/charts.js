// The charts, drawn by Chart.js from what charts.py wrote. Each point carries its own words, as `tip`.
const [INK, BLUE, ORANGE, SLATE, RED] = ["#1b2230", "#2f6fc4", "#e8890c", "#9fb0c7", "#c0392b"];
Chart.register(ChartDataLabels);
Chart.defaults.color = "#4d5768";

function drawChart(id, type, datasets, options) {
  const tooltip = {
    displayColors: false,
    filter: (item, at) => item.raw.tip && at < 4,
    callbacks: { title: () => "", label: (item) => item.raw.tip },
  };
  const legend = { position: "bottom", onClick: null, labels: { usePointStyle: true, filter: (item) => item.text && !item.hidden } };
  return new Chart(byId(id), {
    type,
    data: { datasets },
    options: {
      animation: false,
      maintainAspectRatio: false,
      plugins: { tooltip, legend, datalabels: { display: false, color: INK, textStrokeColor: "white", textStrokeWidth: 3 } },
      ...options,
    },
  });
}

// Lets the arrow keys, Home and End step through a chart's points from left to right.
function stepByKeyboard(chart, startsAt) {
  const points = () =>
    chart.data.datasets
      .flatMap((dataset, datasetIndex) => dataset.data.map((point, index) => ({ point, datasetIndex, index })))
      .filter(({ point, datasetIndex }) => point.tip && chart.isDatasetVisible(datasetIndex))
      .sort((a, b) => a.point.x - b.point.x);
  let at = 0;
  function show(position) {
    const all = points();
    at = Math.max(0, Math.min(position, all.length - 1));
    const active = position === null ? [] : all.slice(at, at + 1);
    chart.setActiveElements(active);
    chart.tooltip.setActiveElements(active, { x: 0, y: 0 });
    chart.update();
    byId(`${chart.canvas.id}-readout`).textContent = active[0]?.point.tip.join(" ") ?? "";
  }
  chart.canvas.addEventListener("focus", () => {
    if (chart.canvas.matches(":focus-visible")) show(points().findIndex(({ point }) => startsAt(point)));
  });
  chart.canvas.addEventListener("blur", () => show(null));
  chart.canvas.addEventListener("keydown", (event) => {
    const position = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: Infinity }[event.key];
    if (position === undefined) return;
    event.preventDefault();
    show(position);
  });
}

function budgetLine(budget, ends, more) {
  const style = { borderColor: RED, borderWidth: 1.5, borderDash: [6, 4], pointRadius: 0, pointHitRadius: 0, pointStyle: "line" };
  return budget ? [{ type: "line", label: budget.name, data: ends(budget.at), ...style, ...more }] : [];
}

function drawMemory({ unit, columns, peak, peakLabel, budget }) {
  const points = columns.map((column, x) => ({ x, ...column }));
  const bars = Object.entries({ forward: BLUE, replay: ORANGE, backward: SLATE }).map(([kind, backgroundColor]) => ({
    label: kind,
    data: points.filter((point) => point.kind === kind),
    backgroundColor,
    pointStyle: "rect",
    hoverBackgroundColor: INK,
    grouped: false,
    barPercentage: 1,
    categoryPercentage: 1,
    inflateAmount: 0.5,
    order: 1,
  }));
  const marker = {
    type: "scatter",
    data: points.slice(peak, peak + 1).map(({ x, y }) => ({ x, y })),
    backgroundColor: RED,
    pointRadius: 4,
    datalabels: { display: true, formatter: () => peakLabel, align: peak > 0.7 * points.length ? 205 : peak < 0.3 * points.length ? 335 : "top" },
  };
  const [min, max] = [-0.5, points.length - 0.5];
  const line = budgetLine(budget, (y) => [{ x: min, y }, { x: max, y }]);
  const x = { type: "linear", min, max, offset: false, ticks: { display: false }, grid: { display: false } };
  const chart = drawChart("timeline", "bar", [...bars.filter((bar) => bar.data.length), marker, ...line], {
    interaction: { mode: "nearest", axis: "x", intersect: false },
    layout: { padding: { top: 20 } },
    scales: {
      x: { ...x, title: { display: true, text: "kernels, in order" } },
      y: { beginAtZero: true, title: { display: true, text: `held, ${unit}` } },
    },
  });
  stepByKeyboard(chart, (point) => point.x === peak);
}

// One lane for each resource. Host memory is a line over them, on an axis of its own.
function drawClocks({ end, lanes, unit, host }) {
  const bars = lanes.map(({ name, bars }, at) => ({
    label: name,
    data: bars,
    backgroundColor: [BLUE, ORANGE, SLATE][at],
    pointStyle: "rect",
    indexAxis: "y",
    grouped: false,
    order: 1,
  }));
  const held = { type: "line", label: "host memory", data: host, yAxisID: "host", stepped: true, borderColor: RED, pointRadius: 0, pointStyle: "line" };
  drawChart("clocks", "bar", host.length ? [...bars, held] : bars, {
    interaction: { mode: "nearest", intersect: false },
    scales: {
      x: { type: "linear", offset: false, min: 0, max: end, ticks: { includeBounds: false }, title: { display: true, text: "modelled time, ms" } },
      y: { type: "category", labels: lanes.map((lane) => lane.name), offset: true },
      host: { axis: "y", type: "linear", position: "right", display: host.length > 0, beginAtZero: true, grid: { display: false }, title: { display: true, text: `on the host, ${unit}` } },
    },
  });
}

// Points that fall together share a label. It goes at a corner that keeps it inside the axes, and off its neighbours.
function pointLabels(side, more) {
  const pixels = ({ scales }, point) => [scales.x.getPixelForValue(point.x), scales.y.getPixelForValue(point.y)];
  const beside = ({ chart, dataset, dataIndex }, from, to) => {
    const [x, y] = pixels(chart, dataset.data[dataIndex]);
    return dataset.data.filter((other) => {
      const [otherX, otherY] = pixels(chart, other);
      return from <= otherX - x && otherX - x < to && Math.abs(otherY - y) < 14;
    });
  };
  const formatter = (_, context) => beside(context, -16, 16).map((point) => point.name).join("\n");
  const align = (context) => {
    const { chart, dataset, dataIndex } = context;
    const [[x, y], lines] = [pixels(chart, dataset.data[dataIndex]), formatter(null, context).split("\n")];
    const [width, height] = [Math.max(...lines.map((line) => chart.ctx.measureText(line).width)) + 16, 15 * lines.length + 8];
    const prefersLeft = side === "below" || beside(context, 16, width).length;
    const isLeft = x + width > chart.chartArea.right || (prefersLeft && x - width > chart.chartArea.left);
    const isBelow = side === "below" ? y + height < chart.chartArea.bottom : y - height < chart.chartArea.top;
    return (isLeft ? 135 : 45) * (isBelow ? 1 : -1);
  };
  return { display: "auto", formatter, align, padding: 0, offset: 4, ...more };
}

function drawFrontier({ unit, curves, policies, own, budget }) {
  const lines = curves.map(({ name, points }, at) => ({
    label: name,
    data: points,
    showLine: true,
    borderColor: [BLUE, ORANGE][at],
    backgroundColor: [BLUE, ORANGE][at],
    borderWidth: 2,
    borderDash: at ? [5, 3] : [],
    pointRadius: points.length > 1 ? 3 : 7,
    order: 2,
  }));
  const dots = { label: "policies", data: policies, borderColor: INK, backgroundColor: "white", pointRadius: 4.5, order: 1 };
  const ours = { label: own.name, data: [own], backgroundColor: RED, borderColor: "white", pointStyle: "rectRot", pointRadius: 7 };
  const line = budgetLine(budget, (x) => [{ x, y: 0 }, { x, y: 1 }], { yAxisID: "whole", order: 3 });
  // With no curve to show, a narrow axis would only make a few bytes look like a great difference.
  const leastRange = curves.every(({ points }) => points.length < 2) ? { suggestedMin: 0.9 * own.x, suggestedMax: 1.1 * own.x } : {};
  const chart = drawChart("frontier", "scatter", [{ ...ours, datalabels: pointLabels("below", { display: true, color: RED }) }, ...lines, ...line, { ...dots, datalabels: pointLabels("above") }], {
    interaction: { mode: "nearest", intersect: false },
    layout: { padding: { top: 16 } },
    scales: {
      x: { grace: "3%", ...leastRange, ticks: { maxRotation: 0, autoSkipPadding: 12 }, title: { display: true, text: `peak, ${unit}` } },
      y: { suggestedMin: 0, suggestedMax: 1, title: { display: true, text: "added time, %" } },
      whole: { axis: "y", display: false, min: 0, max: 1 },
    },
  });
  const toggle = byId("show-policies");
  const showPolicies = () => {
    chart.setDatasetVisibility(chart.data.datasets.length - 1, toggle.checked);
    chart.update();
  };
  // The policies begin hidden if they would squeeze the budgets into a corner.
  const budgets = curves.flatMap((curve) => curve.points);
  const span = (points, axis) => Math.max(...points.map((it) => it[axis])) - Math.min(...points.map((it) => it[axis]));
  const share = (axis) => span(budgets, axis) / span([...budgets, ...policies], axis);
  toggle.checked = budgets.length < 3 || !(share("x") < 0.3 || share("y") < 0.15);
  toggle.addEventListener("change", showPolicies);
  showPolicies();
  stepByKeyboard(chart, (point) => point === own);
}

drawMemory(data.memory);
drawClocks(data.clocks);
drawFrontier(data.frontier);
