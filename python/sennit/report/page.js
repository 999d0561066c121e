// Draws `charts`, which page.html defines, and applies the controls to those that are curves.
const controls = document.getElementById("controls");
const control = id => controls.elements[id];
const places = [...document.querySelectorAll(".chart")];
const chartOf = place => charts[place.dataset.chart];
const curvePlaces = places.filter(place => chartOf(place).curves);
const curveTraces = curvePlaces.flatMap(place => chartOf(place).data);
const greatest = values => values.reduce((a, b) => Math.max(a, b), -Infinity);
const least = values => -greatest(values.map(value => -value));
const lastStep = Math.max(1, greatest(curveTraces.map(trace => greatest(trace.x))));
let zoom = null; // The curves' x range, in plotly's units, while the reader has chosen one.
const heights = new Map(); // The same for the y range of each.

// In steps, so that a branch is as smooth as its parent. The widest is a fifth of the longest run.
function smoothingRadius() {
  const {value, max} = control("smoothing");
  return Math.floor((value / max) ** 2 * lastStep / 10);
}

// A centred mean does not lag. It narrows towards step 0, where a curve is steep. A gap stays.
function smoothed({x, y}, radius) {
  return y.map((value, i) => {
    if (value === null) return null;
    const reach = Math.min(radius, x[i] / 4);
    let sum = 0, count = 0, j = i;
    while (j > 0 && x[i] - x[j - 1] <= reach) j--;
    for (; j < x.length && x[j] - x[i] <= reach; j++) {
      if (y[j] !== null) [sum, count] = [sum + y[j], count + 1];
    }
    return sum / count;
  });
}

// The x range of all the curves, so that they line up.
function wholeRange(isShown, xOf, log) {
  const known = curveTraces.filter(isShown).flatMap(xOf).filter(x => x !== null && (x > 0 || !log));
  if (!known.length) return undefined;
  const [low, high] = [least(known), greatest(known)].map(x => log ? Math.log10(x) : x);
  const margin = (high - low) / 50 || 0.5;
  return [low - margin, high + margin];
}

// The y range that fits the points in view. With `clip`, those of its first third may lie above it.
function fittedRange(traces, xaxis, log, clip) {
  const [left, right] = xaxis.range, values = [], late = [];
  for (const {x, y, fill} of traces) {
    x.forEach((each, i) => {
      const at = xaxis.type === "log" ? Math.log10(each) : each;
      if (each === null || y[i] === null || at < left || at > right || (log && y[i] <= 0)) return;
      values.push(log ? Math.log10(y[i]) : y[i]);
      const isEnd = !fill && i === x.length - 1; // A short run stays in sight.
      if (!clip || isEnd || at > left + (right - left) / 3) late.push(values.at(-1));
    });
  }
  const [low, high] = [least(values), greatest(late.length > 4 ? late : values)];
  return low < high ? [low - (high - low) / 16, high + (high - low) / 16] : undefined;
}

function drawCurves() {
  const radius = smoothingRadius(), unit = control("unit").value, logX = control("log-x").checked;
  controls.querySelector("output").value =
    radius ? `${(2 * radius + 1).toLocaleString("en")} steps` : "off";
  const isShown = trace => controls.querySelector(`[data-run="${trace.run}"]`).checked;
  const xOf = trace => unit === "tokens" ? trace.tokens : trace.x;
  const x = {
    type: logX ? "log" : "linear",
    title: {text: unit, standoff: 4},
    range: zoom ?? wholeRange(isShown, xOf, logX),
  };
  for (const place of curvePlaces) {
    const {data, layout, curves} = structuredClone(chartOf(place));
    const behind = [], front = [];
    for (const trace of data.filter(isShown)) {
      const drawn = {...trace, x: xOf(trace)};
      if (trace.noisy && radius) {
        behind.push({...drawn, opacity: 0.2, hoverinfo: "skip", line: {...trace.line, width: 1}});
        drawn.y = smoothed(trace, radius);
      }
      (trace.fill ? behind : front).push(drawn);
    }
    Object.assign(layout.xaxis, structuredClone(x));
    if (control("log-y").checked) layout.yaxis.type = "log";
    const logY = layout.yaxis.type === "log";
    if (x.range && (curves.falls || zoom)) {
      const clip = curves.falls && control("clip").checked && !zoom && !logX;
      const fitted = [...behind, ...front].filter(trace => !trace.yaxis);
      layout.yaxis.range = fittedRange(fitted, x, logY, clip);
    }
    if (heights.has(place)) layout.yaxis.range = [...heights.get(place)];
    draw(place, [...behind, ...front], layout);
  }
}

// The charts of one section zoom together, if they have one scale.
function follow(leader, change) {
  if ("yaxis.range[0]" in change) heights.set(leader, [...leader.layout.yaxis.range]);
  if (change["yaxis.autorange"]) heights.clear();
  const range = "xaxis.range[0]" in change || "xaxis.range" in change;
  if (!range && !change["xaxis.autorange"]) return;
  const chosen = range ? [...leader.layout.xaxis.range] : null;
  if (chartOf(leader).curves) {
    zoom = chosen;
    return drawCurves();
  }
  const update = range ? {"xaxis.range": chosen} : {"xaxis.autorange": true};
  for (const other of leader.closest("section").querySelectorAll(".chart")) {
    const alike = other.layout.meta?.scale === leader.layout.meta?.scale;
    if (other !== leader && alike) Plotly.update(other, {}, update);
  }
}

function draw(place, data, layout) {
  const isNew = !place.layout;
  // The range that a curve began with is stale once the controls have changed its axes.
  const [doubleClick, reset] =
    chartOf(place).curves ? ["autosize", "autoScale2d"] : ["reset+autosize", "resetScale2d"];
  const modeBarButtons = [["zoom2d", "pan2d", reset, "toImage"]];
  const config = {responsive: true, displaylogo: false, doubleClick, modeBarButtons};
  Plotly.react(place, data, layout, config);
  if (isNew) place.on("plotly_relayout", change => follow(place, change));
}

// A chart can take its size only once it is unfolded.
function drawUnfolded() {
  for (const place of places) {
    if (place.layout || place.closest("details:not([open])")) continue;
    draw(place, chartOf(place).data, chartOf(place).layout);
  }
}

let frame = 0; // A dragged slider asks for more redraws than there is time for.
controls.addEventListener("input", ({target}) => {
  if (target.id === "unit" || target.id === "log-x") zoom = null;
  if (target.id === "log-y" || !zoom) heights.clear();
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(drawCurves);
});
document.addEventListener("toggle", drawUnfolded, true);
drawCurves();
drawUnfolded();
