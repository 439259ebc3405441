// What the model would say, at the end and at every position.

function predictionView() {
  const { ids, probabilities } = data.guesses;
  const map = {
    rows: ids.length,
    columns: ids[0].length,
    rowLabels: data.tokens.T.map((token) => `${token} →`),
    columnLabels: ids[0].map((_, rank) => String(rank + 1)),
    axes: [say("position_axis"), say("rank_axis")],
    start: [range(ids.length).at(data.place), 0],
    scale: "share",
    at: (position, rank) => probabilities[position][rank],
    text: (position, rank) =>
      [data.names[ids[position][rank]], percent(probabilities[position][rank])],
    tip: (position, rank) => guessLine(ids[position][rank], probabilities[position][rank]),
    outlined: (position, rank) => ids[position][rank] === data.labels.ids[position],
    cell: [3.2, 9],
    height: Math.max(18, 2.4 * ids.length),
  };
  const answers = guessBars(ids.at(data.place), probabilities.at(data.place));
  return box("stack",
    heading("prediction"),
    prose("prediction"),
    box("columns top",
      figure(say("likeliest"), say("after", { token: data.tokens.T.at(data.place) }), answers),
      figure(say("every_position"), frameHint(map), heatmap(map))));
}

addView({ name: "prediction", chapter: "prediction", draw: predictionView });
