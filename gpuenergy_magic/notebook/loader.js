// Loads plotly.js once for each page, from bytes that the kernel sends. plot.js waits for it.

async function importPlotly(zipped) {
  const stream = new Blob([zipped]).stream().pipeThrough(new DecompressionStream("gzip"));
  // Our own `module` and `define` keep it apart from any other plotly or require.js on the page.
  const source = [
    "const module = {exports: {}}, exports = module.exports, define = undefined;\n",
    await new Response(stream).blob(),
    "\nexport default module.exports;",
  ];
  const url = URL.createObjectURL(new Blob(source, { type: "text/javascript" }));
  const others = globalThis.Plotly;
  try {
    return (await import(url)).default;
  } finally {
    globalThis.Plotly = others;
    URL.revokeObjectURL(url);
  }
}

function initialize({ model }) {
  const page = (globalThis.gpuenergy ??= {});

  function load() {
    const zipped = model.get("script");
    if (!zipped?.byteLength) return;
    page.loading ??= importPlotly(zipped).then((plotly) => {
      page.plotly = plotly;
      globalThis.dispatchEvent(new Event("gpuenergy-plotly"));
    });
    model.send("loaded");
  }

  model.on("change:script", load);
  load();
  if (!page.loading) model.send("missing"); // The page has been reloaded.
}

export default { initialize };
