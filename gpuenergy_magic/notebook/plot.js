// Shows the latest frame from the kernel: a headline as HTML, and a plotly figure.

const BUTTON = `position:absolute;top:4px;right:16px;padding:3px 14px;font:inherit;font-size:12px;
  color:inherit;background:none;border:1px solid #8888;border-radius:4px;cursor:pointer`;

function add(parent, tag, style, text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.style.cssText = style;
  element.textContent = text;
  return element;
}

function render({ model, el }) {
  const page = (globalThis.gpuenergy ??= {});
  const root = add(el, "div", "position:relative;color:var(--jp-content-font-color1,inherit)");
  root.className = "gpuenergy-live";
  const headline = add(root, "div", "min-height:48px;font-variant-numeric:tabular-nums");
  add(headline, "span", "font-size:17px;line-height:1.6;opacity:0.6", "Measuring…");
  const plot = add(root, "div", "width:100%");
  if (model.get("stoppable")) {
    add(root, "button", BUTTON, "Stop").onclick = () => model.send("stop");
  }

  // Only the newest frame is drawn, and none in a hidden tab, so there is never a backlog.
  let request = 0;
  function schedule() {
    request ||= requestAnimationFrame(paint);
  }

  function paint() {
    request = 0;
    if (!model.get("frame")) return;
    const { html, figure } = JSON.parse(model.get("frame"));
    headline.innerHTML = html;
    if (!figure || !page.plotly || !plot.clientWidth) return;
    const layout = { ...figure.layout, width: plot.clientWidth, uirevision: "live" };
    page.plotly.react(plot, figure.data, layout, { displayModeBar: false });
  }

  model.on("change:frame", schedule);
  globalThis.addEventListener("gpuenergy-plotly", schedule);
  schedule();
  return () => {
    cancelAnimationFrame(request);
    model.off("change:frame", schedule);
    globalThis.removeEventListener("gpuenergy-plotly", schedule);
    page.plotly?.purge(plot);
  };
}

export default { render };
