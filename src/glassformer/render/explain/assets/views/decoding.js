// One more token, read with a cache.

function decodingView() {
  const { attention, token, n_cached: cached, ...cache } = data.decoding;
  const map = {
    rows: attention.length,
    columns: cached + 1,
    rowLabels: cache.layers.map((n) => say("layer_n", { n })),
    columnLabels: [...data.tokens.T.slice(0, cached), data.names[token]],
    axes: [say("layer_axis"), say("keys")],
    sums: true,
    scale: "share",
    at: (layer, position) => attention[layer][position],
    mark: { columns: [cached, cached + 1] },
    cell: [0.6, 7],
  };
  const bar = (key, value, part) => ({ label: say(key), value, text: count(value), part });
  const work = [bar("without_cache", cache.uncached_flops, "add"), bar("with_cache", cache.flops)];
  const room = [bar("as_keys", cache.unpacked_bytes, "add"), bar("as_latent", cache.latent_bytes)];
  return box("stack",
    heading("decoding"),
    prose("decoding"),
    headlines(
      ...Object.entries(cache.cache_shapes)
        .map(([kind, sizes]) => [sizes.join(" × "), say(`cache_${kind}`)]),
      [count(cache.cache_bytes), say("cache_bytes")],
      [cache.difference.toExponential(1), say("cache_difference")]),
    figure(say("work"), "", bars(work)),
    cache.latent_bytes > 0 && figure(say("latent_saving"), "", bars(room)),
    attention.length > 0 && figure(say("new_attention"), say("mean_of_heads"), heatmap(map)),
    attention.length < data.layers.decoder && absentWeights());
}

addView({ name: "decoding", chapter: "choosing", draw: decodingView });
