// The map of one step, drawn in the screen's own pixels so that its text keeps its size.
const MARGIN = 34; // pixels around the paths
const LETTER = 11.5; // half the pixels that a choice's letter takes, with its outline
const STOREY = 1.5; // metres up or down, past which a viewpoint is on another floor

// Such as "2.9 m up", or "" if it is on the same floor.
function otherFloor({ positions }, from, to) {
  const rise = positions[to][2] - positions[from][2];
  return Math.abs(rise) > STOREY ? `${Math.abs(rise).toFixed(1)} m ${rise > 0 ? "up" : "down"}` : "";
}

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

// A box is its middle, half its width and half its height.
const boxAt = ([x, y], across, down = across) => ({ x, y, across, down });
const isFree = (box, taken) =>
  taken.every((other) => Math.abs(box.x - other.x) >= box.across + other.across || Math.abs(box.y - other.y) >= box.down + other.down);

// The free box that is nearest to a point. Only a map that is full puts one thing on another.
function boxBeside([x, y], across, down, taken, width, height) {
  const within = (value, half, size) => Math.min(Math.max(value, half), size - half);
  for (let gap = 14; gap < Math.max(width, height); gap += 8) {
    for (let turn = 0, turns = gap > 40 ? 24 : 12; turn < turns; turn++) {
      const angle = (2 * Math.PI * turn) / turns;
      const middle = [within(x + Math.sin(angle) * (gap + across), across, width), within(y - Math.cos(angle) * (gap + down), down, height)];
      if (isFree(boxAt(middle, across, down), taken)) return boxAt(middle, across, down);
    }
  }
  return boxAt([x, y], across, down);
}

// A line from a point to the edge of its box, unless they are next to each other.
function leader([x, y], box, least) {
  const edge = (value, middle, half) => Math.min(Math.max(value, middle - half), middle + half);
  const end = [edge(x, box.x, box.across - 4), edge(y, box.y, box.down - 4)];
  return Math.hypot(end[0] - x, end[1] - y) > least ? [svg("polyline", { class: "leader", points: `${x},${y} ${end}` })] : [];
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
  const [here, goal, parting] = [walked[step.at], episode.path.at(-1), departure(episode)];
  const framed = [...episode.path, ...alone, ...walked, ...episode.steps.flatMap((each) => each.options)];
  const [scale, pixels] = project(map.positions, framed, width, height);

  const level = (viewpoint) => otherFloor(map, here, viewpoint);
  const floor = (...viewpoints) => (viewpoints.some(level) ? " elsewhere" : "");
  const segment = (kind, ...ends) =>
    svg("polyline", { class: kind + floor(...ends), points: ends.map((each) => pixels[each]).join(" ") });
  const line = (kind, viewpoints) => viewpoints.slice(1).map((each, place) => segment(kind, viewpoints[place], each));
  const dot = (kind, viewpoint, r) => svg("circle", { class: kind, cx: pixels[viewpoint][0], cy: pixels[viewpoint][1], r });
  const square = (kind, viewpoint, half) => {
    const [x, y] = pixels[viewpoint];
    return svg("rect", { class: kind + floor(viewpoint), x: x - half, y: y - half, width: 2 * half, height: 2 * half });
  };

  const taken = [boxAt(pixels[here], 10), boxAt([67, height - 15], 67, 15)]; // the agent and the scale
  const take = (box) => (taken.push(box), box);
  const beside = (viewpoint, across, down) => take(boxBeside(pixels[viewpoint], across, down, taken, width, height));
  // A letter lies on its own place, unless it would hide another letter or that letter's place.
  const tips = step.options.map((each) => boxAt(pixels[each], 2));
  const spots = step.options.map((viewpoint, place) => {
    const box = boxAt(pixels[viewpoint], LETTER);
    return isFree(box, [...taken, ...tips.filter((_, other) => other !== place)]) && take(box);
  });
  taken.push(...tips);
  const choices = step.options.map((viewpoint, place) => {
    const box = spots[place] || beside(viewpoint, LETTER, LETTER);
    const kind = (map.neighbours[here].includes(viewpoint) ? "" : " far") + (place === chosen(step) ? " chosen" : "");
    const circle = svg("circle", { class: "choice" + kind, cx: box.x, cy: box.y, r: 10 });
    return [
      leader(pixels[viewpoint], box, 0).map((each) => svg("g", { class: floor(viewpoint) }, each, dot("tip", viewpoint, 2))),
      svg("g", { class: "letter" + floor(viewpoint) }, circle, svg("text", { x: box.x, y: box.y }, letter(place))),
    ];
  });

  const named = new Map(); // one label to a viewpoint, such as "goal, end"
  const names = [[walked[0], "start"], [goal, "goal"], [walked.at(-1), "end"], [parting?.viewpoint, `step ${parting?.step}`]];
  for (const [viewpoint, name] of names) {
    if (viewpoint !== undefined) named.set(viewpoint, [...(named.get(viewpoint) ?? []), name]);
  }
  taken.push(...[...named.keys()].map((each) => boxAt(pixels[each], 13))); // their rings and squares
  const labels = [...named].map(([viewpoint, own]) => {
    const words = own.join(", ") + (level(viewpoint) && ` (${level(viewpoint)})`);
    const box = beside(viewpoint, 4.2 * words.length + 3, 9);
    return [leader(pixels[viewpoint], box, 22), svg("text", { class: "label", x: box.x, y: box.y }, words)];
  });

  byId("map").replaceChildren(
    ...(goal === undefined || !data.success_radius ? [] : [dot("radius" + floor(goal), goal, data.success_radius * scale)]),
    ...map.neighbours.flatMap((others, one) => others.filter((other) => other > one).map((other) => segment("edge", one, other))),
    ...line("true", episode.path),
    ...line("ahead", walked.slice(step.at)),
    ...line("walked", walked.slice(0, step.at + 1)),
    ...line("alone", alone),
    ...line(step.stop_reason ? "back" : "move", [here, ...step.path]),
    ...pixels.map((_, each) => (episode.near_goal.includes(each) ? dot("viewpoint near" + floor(each), each, 4.5) : dot("viewpoint" + floor(each), each, 3))),
    square("end", walked.at(-1), 13),
    ...(alone.length ? [square("end member", alone.at(-1), 16)] : []),
    ...(parting ? [dot("departure" + floor(parting.viewpoint), parting.viewpoint, 13)] : []),
    ...[...choices, ...labels].flatMap(([lines]) => lines),
    dot("here", here, 9),
    ...[...choices, ...labels].map(([, mark]) => mark),
    ...(map.sketch ? [] : scaleBar(scale, height)),
  );
  for (const key of document.querySelectorAll("[data-drawn]")) key.hidden = !byId("map").querySelector(`.${key.dataset.drawn}`);
  byId("sketch").hidden = !map.sketch;
}
