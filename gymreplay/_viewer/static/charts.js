// Plotly, in the page's colours. Titles and legends are our own elements, since Plotly reads markup.

import { element } from "./page.js";

export const MARGIN = { l: 52, r: 10, t: 4, b: 24 };
const COLOURS = ["#4c82f0", "#e8862b", "#23a88b", "#a56de2", "#d9b222", "#e2618f", "#3fb3d6", "#8a93a5"];

let loading;

// Loaded on first use, so that the numbers and the table need not wait for it.
function plotly() {
  loading ??= new Promise((resolve, reject) => {
    const script = Object.assign(document.createElement("script"), { src: "plotly.js" });
    script.onload = () => resolve(window.Plotly);
    script.onerror = () => reject(new Error("The plotting library did not load; reload the page."));
    document.head.append(script);
  });
  return loading;
}

export const colour = (index) => COLOURS[index % COLOURS.length];

export const escaped = (text) => text.replace(/[&<>]/g, (char) => `&#${char.charCodeAt(0)};`);

export function chartCard(title, note = "") {
  const plot = element("div", "plot");
  const card = element("section", "card", element("h2", "", title, element("span", "muted", note)), plot);
  return { card, plot };
}

export async function draw(plot, traces, { xaxis, yaxis, ...layout } = {}) {
  const Plotly = await plotly();
  // Each chart gets a task of its own, so the page paints and responds between them.
  await new Promise((resolve) => setTimeout(resolve));
  if (!plot.offsetParent) return false;
  const style = getComputedStyle(document.body);
  const [line, muted, card, text] = ["line", "muted", "card", "text"].map((name) =>
    style.getPropertyValue(`--${name}`),
  );
  const axis = { gridcolor: line, zeroline: false, exponentformat: "SI", showspikes: false };
  await Plotly.react(
    plot,
    traces,
    {
      margin: MARGIN,
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      font: { family: style.fontFamily, size: 11, color: muted },
      hoverlabel: { bgcolor: card, bordercolor: muted, font: { color: text } },
      showlegend: false,
      uirevision: "kept",
      xaxis: { ...axis, showgrid: false, ...xaxis },
      yaxis: { ...axis, ticklabelstandoff: 4, fixedrange: true, nticks: 5, ...yaxis },
      ...layout,
    },
    { displayModeBar: false, showTips: false, responsive: true, doubleClick: "reset" },
  );
  return true;
}

export function setRange(plot, range) {
  window.Plotly.relayout(plot, { "xaxis.range": [...range] });
}

export function clear(container) {
  for (const plot of container.querySelectorAll(".js-plotly-plot")) window.Plotly.purge(plot);
  container.replaceChildren();
}

export function extent(values) {
  const drawn = values.filter((value) => value !== null);
  return drawn.length ? [Math.min, Math.max].map((pick) => drawn.reduce((a, b) => pick(a, b))) : [null, null];
}

// Ticks between whole numbers mean nothing for steps, episodes and discrete actions.
export function wholeTicks(values) {
  const [low, high] = extent(values);
  const areFew = high - low <= 6 && values.every((value) => value % 1 === 0 && Math.abs(value) < 1e6);
  // Explicit ticks, since around a single value Plotly would also label its neighbours, such as episode -1.
  return areFew ? { tickvals: Array.from({ length: high - low + 1 }, (_, at) => low + at) } : {};
}
