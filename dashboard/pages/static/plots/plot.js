// The <plot-view> element: the only module that knows how Plotly is loaded, themed and redrawn.

import { h } from "../core/dom.js";

/** CSS custom properties of styles/base.css, which figures get as `colors`. */
const COLOR_NAMES = [
  "surface",
  "text",
  "muted",
  "border",
  "grid",
  "accent",
  "secondary",
  "subtle",
  "gold",
  "error",
  "success",
  "warm",
  "cool",
];
const PLOTLY_CONFIG = {
  displaylogo: false,
  doubleClick: "autosize",
  showTips: false,
  modeBarButtons: [["autoScale2d", "toImage"]],
};

const plotlyLoaded = new Promise((resolve, reject) => {
  if (window.Plotly) return resolve();
  const script = document.getElementById("plotly");
  script.onload = resolve;
  script.onerror = reject;
});

/**
 * @param {string} label The accessible name, and the plot's identity across redraws.
 * @param {number} height In pixels.
 * @param {function} buildFigure Takes a context of `colors`, `width` and `zoomRange` (of the x axis, or null), and
 *   returns Plotly's `data` and `layout`.
 * @param {function} [onSelect] Called with the `customdata` of a clicked point.
 */
export function renderPlot(label, height, buildFigure, onSelect) {
  return h("plot-view", {
    key: label,
    role: "img",
    "aria-label": label,
    style: `height:${height}px`,
    ".onSelect": onSelect,
    ".buildFigure": buildFigure,
  });
}

const waitForPaint = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));

/** Plots are drawn one at a time, so that the first is painted before the others are built. */
let drawQueue = Promise.resolve();

class PlotView extends HTMLElement {
  #container = document.createElement("div");
  #resizeObserver = new ResizeObserver(() => this.#scheduleDraw());
  #buildFigure;
  #drawnFigureJson;
  #isDrawScheduled = false;

  set buildFigure(buildFigure) {
    this.#buildFigure = buildFigure;
    this.#scheduleDraw();
  }

  connectedCallback() {
    this.append(this.#container);
    this.#resizeObserver.observe(this);
  }

  disconnectedCallback() {
    this.#resizeObserver.disconnect();
    window.Plotly?.purge(this.#container);
  }

  #scheduleDraw() {
    if (this.#isDrawScheduled) return;
    this.#isDrawScheduled = true;
    drawQueue = drawQueue
      .then(() => plotlyLoaded)
      .then(() => this.#drawFigure())
      .catch((error) => {
        this.dataset.state = "failed";
        reportError(error);
      })
      .then(waitForPaint);
  }

  async #drawFigure() {
    this.#isDrawScheduled = false;
    if (!this.isConnected) return;
    const container = this.#container;
    const colors = resolveColors(this);
    const zoomRange = container.layout?.xaxis.autorange === false ? container.layout.xaxis.range : null;
    const figure = this.#buildFigure({ colors, zoomRange, width: this.clientWidth });
    const layout = {
      template: buildTemplate(colors),
      width: this.clientWidth,
      height: this.clientHeight,
      uirevision: 1,
      ...figure.layout,
    };
    const figureJson = JSON.stringify([figure.data, layout]);
    if (figureJson === this.#drawnFigureJson) return;
    const isFirstDraw = !this.#drawnFigureJson;
    this.#drawnFigureJson = figureJson;
    await Plotly.react(container, figure.data, layout, PLOTLY_CONFIG);
    this.dataset.state = "drawn";
    if (!isFirstDraw) return;
    container.on("plotly_relayout", () => this.#scheduleDraw());
    container.on("plotly_click", ({ points: [point], event }) => {
      const selection = findTopmostMarkerData(container, event) ?? point.customdata;
      if (selection) this.onSelect?.(selection);
    });
  }
}

customElements.define("plot-view", PlotView);

/** Return the `customdata` of the marker that is visible under the pointer. Plotly reports the smallest one there. */
function findTopmostMarkerData(container, { clientX, clientY }) {
  const marker = [...container.querySelectorAll(".scatterlayer .point")].findLast((element) => {
    const { left, right, top, bottom } = element.getBoundingClientRect();
    return clientX >= left && clientX <= right && clientY >= top && clientY <= bottom;
  });
  return marker?.__data__.data;
}

/** Plotly cannot parse `light-dark()`, so the browser resolves each colour through the element's `color`. */
function resolveColors(element) {
  const colors = {};
  for (const name of COLOR_NAMES) {
    element.style.color = `var(--${name})`;
    colors[name] = getComputedStyle(element).color;
  }
  element.style.color = "";
  return colors;
}

function buildTemplate(colors) {
  const family = getComputedStyle(document.body).fontFamily;
  const axis = {
    automargin: true,
    gridcolor: colors.grid,
    linecolor: colors.border,
    zeroline: false,
    ticks: "",
    ticklabelstandoff: 4,
    title: { standoff: 10, font: { size: 12 } },
  };
  return {
    layout: {
      font: { family, size: 12, color: colors.muted },
      paper_bgcolor: colors.surface,
      plot_bgcolor: colors.surface,
      margin: { l: 68, r: 8, t: 42, b: 50 }, // large enough for most labels, since automargin costs a second draw
      xaxis: { ...axis, showline: true },
      yaxis: axis,
      showlegend: true,
      legend: { orientation: "h", x: 0, y: 1.01, yanchor: "bottom", font: { color: colors.text } },
      hovermode: "closest",
      hoverlabel: {
        align: "left",
        bgcolor: colors.surface,
        bordercolor: colors.border,
        font: { family, color: colors.text },
      },
      annotationdefaults: { showarrow: false },
      modebar: { bgcolor: "transparent", color: colors.muted, activecolor: colors.accent },
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // on touch screens, dragging scrolls the page
    },
  };
}
