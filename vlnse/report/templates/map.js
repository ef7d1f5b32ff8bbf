// The map of one step, drawn in the screen's own pixels so that its text keeps its size.
const MARGIN = 34; // pixels around the paths
const STOREY = 1.5; // metres up or down, past which a viewpoint is on another floor

// The pixels to a metre, and each viewpoint's pixel, such that those in `framed` fit.
function project(positions, framed, width, height) {
  const [[left, right], [bottom, top]] = [0, 1].map((axis) => {
    const values = framed.map((each) => positions[each][axis]);
    return [Math.min(...values), Math.max(...values)];
  });
  const scale = Math.min((width - 2 * MARGIN) / (right - left + 1), (height - 2 * MARGIN) / (top - bottom + 1));
  const pixel = ([x, y]) => [width / 2 + (x - (left + right) / 2) * scale, height / 2 - (y - (bottom + top) / 2) * scale];
  return [scale, positions.map(pixel)];
}

// Each label goes on the nearest side of its point where it covers no mark and no earlier label.
function placeLabels(labels, marks, width, height) {
  const taken = marks.map(([x, y]) => ({ x, y, across: 12, down: 12 }));
  return labels.flatMap(([[x, y], words]) => {
    const [across, down] = [4.2 * words.length, 9];
    const sides = [[0, -1], [0, 1], [1, 0], [-1, 0], [1, -1], [-1, -1], [1, 1], [-1, 1]];
    const boxes = [16, 34, 52, 70].flatMap((gap) => sides.map(([right, below]) => ({
      x: Math.min(Math.max(x + right * (gap + across), across), width - across),
      y: Math.min(Math.max(y + below * (gap + down), down), height - down),
      across, down, gap,
    })));
    const isFree = (box) =>
      taken.every((other) => Math.abs(box.x - other.x) >= across + other.across || Math.abs(box.y - other.y) >= down + other.down);
    const box = boxes.find(isFree) ?? boxes[0];
    taken.push(box);
    return [
      ...(box.gap > 16 ? [svg("polyline", { class: "leader", points: `${x},${y} ${box.x},${box.y}` })] : []),
      svg("text", { class: "label", x: box.x, y: box.y }, words),
    ];
  });
}

function scaleBar(scale, height) {
  const metres = [100, 50, 20, 10, 5, 2, 1].find((each) => each * scale <= 110) ?? 1;
  const [end, y] = [12 + metres * scale, height - 10];
  return [
    svg("polyline", { class: "scale", points: `12,${y - 4} 12,${y} ${end},${y} ${end},${y - 4}` }),
    svg("text", { id: "scale", x: (12 + end) / 2, y: y - 10 }, `${metres} m`),
  ];
}

function drawMap(episode, step, alone) {
  const { map } = episode;
  const { clientWidth: width, clientHeight: height } = byId("map");
  const walked = episode.ensemble.viewpoints;
  const [here, goal] = [walked[step.at], episode.path.at(-1)];
  const framed = [...episode.path, ...alone, ...walked, ...episode.steps.flatMap((each) => each.options)];
  const [scale, pixels] = project(map.positions, framed, width, height);

  const rise = (viewpoint) => map.positions[viewpoint][2] - map.positions[here][2];
  const floor = (...viewpoints) => (viewpoints.some((each) => Math.abs(rise(each)) > STOREY) ? " elsewhere" : "");
  const segment = (kind, ...ends) =>
    svg("polyline", { class: kind + floor(...ends), points: ends.map((each) => pixels[each]).join(" ") });
  const line = (kind, viewpoints) => viewpoints.slice(1).map((each, place) => segment(kind, viewpoints[place], each));
  const dot = (kind, viewpoint, r) => svg("circle", { class: kind, cx: pixels[viewpoint][0], cy: pixels[viewpoint][1], r });
  const square = (kind, viewpoint, half) => {
    const [x, y] = pixels[viewpoint];
    return svg("rect", { class: kind + floor(viewpoint), x: x - half, y: y - half, width: 2 * half, height: 2 * half });
  };
  const choice = (viewpoint, place) => {
    const kind = (map.neighbours[here].includes(viewpoint) ? "" : " far") + (place === chosen(step) ? " chosen" : "");
    return svg("g", {}, dot("choice" + kind, viewpoint, 10), svg("text", { x: pixels[viewpoint][0], y: pixels[viewpoint][1] }, letter(place)));
  };
  const choices = step.options.map(choice);

  const named = new Map(); // one label to a viewpoint, such as "goal, end"
  for (const [viewpoint, name] of [[walked[0], "start"], [goal, "goal"], [walked.at(-1), "end"]]) {
    if (viewpoint !== undefined) named.set(viewpoint, [...(named.get(viewpoint) ?? []), name]);
  }
  const labels = [...named].map(([viewpoint, names]) => {
    const level = floor(viewpoint) && ` (${Math.abs(rise(viewpoint)).toFixed(1)} m ${rise(viewpoint) > 0 ? "up" : "down"})`;
    return [pixels[viewpoint], names.join(", ") + level];
  });

  byId("map").replaceChildren(
    ...(goal === undefined ? [] : [dot("radius" + floor(goal), goal, data.success_radius * scale)]),
    ...map.neighbours.flatMap((others, one) => others.filter((other) => other > one).map((other) => segment("edge", one, other))),
    ...line("true", episode.path),
    ...line("ahead", walked.slice(step.at)),
    ...line("walked", walked.slice(0, step.at + 1)),
    ...line("alone", alone),
    ...line(step.stop_reason ? "back" : "move", [here, ...step.path]),
    ...pixels.map((_, each) => (episode.near_goal.includes(each) ? dot("viewpoint near" + floor(each), each, 4.5) : dot("viewpoint" + floor(each), each, 3))),
    square("end", walked.at(-1), 13),
    ...(alone.length ? [square("end member", alone.at(-1), 16)] : []),
    ...placeLabels(labels, [here, ...step.options].map((each) => pixels[each]), width, height),
    dot("here", here, 9),
    ...choices,
    ...choices.slice(chosen(step), chosen(step) + 1), // appended again, it moves on top of the others
    ...(map.sketch ? [] : scaleBar(scale, height)),
  );
  for (const key of document.querySelectorAll("[data-drawn]")) key.hidden = !byId("map").querySelector(`.${key.dataset.drawn}`);
  byId("sketch").hidden = !map.sketch;
}
