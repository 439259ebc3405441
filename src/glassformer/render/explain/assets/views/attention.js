// Attention by layer and head, labelled with tokens.

function thumbnail(map) {
  const canvas = element("canvas", { width: map.columns, height: map.rows });
  const pen = canvas.getContext("2d");
  for (const row of range(map.rows)) {
    for (const column of range(map.columns)) {
      pen.fillStyle = blend(look.share, strength(map, map.at(row, column), 1));
      pen.fillRect(column, row, 1, 1);
    }
  }
  return canvas;
}

const shownTopics = () =>
  ["cross_weights", "encoder_weights", "decoder_weights"].filter((topic) => attentionSteps(topic).length);
const layersOf = (topic) => attentionSteps(topic).map((step) => step.layer);
const headsOf = (topic) => range(attentionSteps(topic)[0]?.shape[1] ?? 0);

/** A translator's alignment is clearest in the mean. */
const orMean = (topic, values) => oneOf([MEAN, ...values], topic === "cross_weights" ? MEAN : values[0]);

function attentionView(chosen) {
  if (!chosen.topic) return box("stack", heading("attention_view"), absentWeights());
  const topics = shownTopics().map((topic) => [topic, say(topic)]);
  const withMean = (options) => [[MEAN, say("mean")], ...options];
  const steps = attentionSteps(chosen.topic);
  const map = attentionMap(chosen);

  const layer = chosen.layer === MEAN ? say("mean_of_layers") : say("layer_n", { n: chosen.layer });
  const head = chosen.head === MEAN ? say("mean_of_heads") : say("head_n", { n: chosen.head });
  const [shown, whole] = [[map.rows, map.columns], steps[0].shape.slice(-2)].map((sizes) => sizes.join(" × "));
  const detail = [layer, head, shown !== whole && say("cropped", { shown, whole })].filter(Boolean).join(" · ");
  const heads = range(steps[0].shape[1]).map((index) =>
    [index, [thumbnail(attentionMap({ ...chosen, head: index })), say("head_n", { n: index })]]);
  return box("stack",
    heading(chosen.topic === "cross_weights" ? "alignment" : "attention_view"),
    prose(chosen.topic),
    absentWeights(),
    box("row",
      hasSource && chips("topic", "", topics, chosen.topic, (topic) => change({ topic })),
      chips("layer", say("layer"), withMean(steps.map((step) => [step.layer, step.layer])), chosen.layer, (layer) => change({ layer })),
      chips("head", say("head_label"), withMean(numbered(heads.length)), chosen.head, (head) => change({ head }))),
    box("columns",
      figure(told(steps.find((step) => step.layer === chosen.layer) ?? steps[0]).title, detail, heatmap({ ...map, cell: [0.6, 5.5], height: 21 })),
      figure(say("lines"), say("attention_hint"), links(map))),
    box("card",
      element("b", {}, say("every_head")), " ", muted(layer),
      box("thumbnails", choices("thumbnail", heads, chosen.head, (head) => change({ head })))));
}

addView({
  name: "attention_view",
  chapter: "attention",
  fields: {
    topic: () => oneOf(shownTopics()),
    layer: ({ topic }) => orMean(topic, layersOf(topic)),
    head: ({ topic }) => orMean(topic, headsOf(topic)),
  },
  layerBy: (by) => change({ layer: neighbour([MEAN, ...layersOf(state.own.topic)], state.own.layer, by) }),
  draw: attentionView,
});
