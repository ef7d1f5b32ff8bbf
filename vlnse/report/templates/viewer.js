// The episode viewer. Users' text reaches the page only as text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const SIDE = 520; // of the map, in its own units
const MARGIN = 2.5; // metres around the paths
const STOREY = 1.5; // metres up or down, past which a viewpoint is drawn faintly

const successes = (episode) => episode.members.filter((walk) => walk.success).length;
const FILTERS = {
  "all": () => true,
  "members' outcomes differ": (each) => successes(each) > 0 && successes(each) < each.members.length,
  "ensemble succeeds, a member fails": (each) => each.ensemble.success && successes(each) < each.members.length,
  "ensemble fails, a member succeeds": (each) => !each.ensemble.success && successes(each) > 0,
  "all fail": (each) => !each.ensemble.success && successes(each) === 0,
};

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS(byId("map").namespaceURI, tag), attributes, children);
const number = (place) => html("span", { class: "number", title: data.names[place] }, place + 1);
const letter = (place) => (place < 26 ? String.fromCharCode(65 + place) : String(place + 1));

function drawMap(episode, step, alone) {
  const map = data.maps[episode.scan];
  const walked = episode.ensemble.viewpoints;
  const framed = [...episode.path, ...alone, ...walked.flatMap((each) => [each, ...map.neighbours[each]])];
  const [[left, right], [bottom, top]] = [0, 1].map((axis) => {
    const values = framed.map((each) => map.positions[each][axis]);
    return [Math.min(...values), Math.max(...values)];
  });
  const scale = SIDE / (Math.max(right - left, top - bottom) + MARGIN);
  const at = (viewpoint) => {
    const [x, y] = map.positions[viewpoint];
    return [SIDE / 2 + (x - (left + right) / 2) * scale, SIDE / 2 - (y - (bottom + top) / 2) * scale];
  };
  const here = walked[step];
  const storey = (each) => (Math.abs(map.positions[each][2] - map.positions[here][2]) > STOREY ? " elsewhere" : "");
  const line = (kind, viewpoints) => svg("polyline", { class: kind, points: viewpoints.map(at).join(" ") });
  const dot = (kind, viewpoint, r) =>
    svg("circle", { class: kind, cx: at(viewpoint)[0], cy: at(viewpoint)[1], r }, svg("title", {}, map.viewpoints[viewpoint]));
  const text = (kind, viewpoint, words, down) =>
    svg("text", { class: kind, x: at(viewpoint)[0], y: at(viewpoint)[1] + down }, words);

  byId("map").setAttribute("viewBox", `0 0 ${SIDE} ${SIDE}`);
  byId("map").replaceChildren(
    ...map.neighbours.flatMap((others, one) =>
      others.filter((other) => other > one).map((other) => line("edge" + (storey(one) || storey(other)), [one, other]))),
    ...map.positions.map((_, each) => dot("viewpoint" + storey(each), each, 3)),
    line("true", episode.path),
    line("ahead", walked.slice(step)),
    line("walked", walked.slice(0, step + 1)),
    line("alone", alone),
    ...map.neighbours[here].flatMap((each, place) => [dot("choice", each, 10), text("", each, letter(place), 0)]),
    dot("here", here, 9),
    text("label", episode.path[0], "start", -19),
    text("label", episode.path.at(-1), "goal", 19),
  );
}

function drawVotes(episode, step) {
  const { vote, member_scores: members } = episode.steps[step];
  const [here, next] = episode.ensemble.viewpoints.slice(step);
  const choices = data.maps[episode.scan].neighbours[here];
  const taken = next === undefined ? choices.length : choices.indexOf(next);
  const cell = (scores, place) =>
    html("td", { class: scores[place] === Math.max(...scores) ? "best" : "" }, scores[place].toFixed(2));
  byId("votes").replaceChildren(
    html("tr", {}, html("th", {}, "choice"), ...members.map((_, place) => html("th", {}, number(place))),
      html("th", {}, data.vote === "sum" ? "sum" : "mean probability")),
    ...vote.map((_, place) =>
      html("tr", { class: place === taken ? "taken" : "" }, html("th", {}, place < choices.length ? letter(place) : "STOP"),
        ...[...members, vote].map((scores) => cell(scores, place)))),
  );
}

function drawInstruction(episode, step) {
  const { attention } = episode.steps[step];
  const most = Math.max(...attention) || 1;
  const words = episode.words.map((word, place) =>
    html("span", { style: `background: rgba(255, 190, 40, ${attention[place] / most})`, title: `${(100 * attention[place]).toFixed(1)}%` }, word));
  byId("instruction").replaceChildren(...words.flatMap((word, place) => (place ? [" ", word] : [word])));
}

function drawEndings(episode) {
  const row = (walk, attributes, ...name) =>
    html("tr", attributes, html("th", {}, ...name),
      html("td", { class: walk.success ? "" : "failed" }, walk.success ? "succeeds" : "fails"),
      html("td", {}, walk.viewpoints.length - 1), html("td", {}, walk.error.toFixed(1)));
  byId("endings").replaceChildren(
    html("tr", {}, ...["", "", "moves", "NE m"].map((label) => html("th", {}, label))),
    ...episode.members.map((walk, place) => row(walk, {}, number(place), " ", data.names[place])),
    row(episode.ensemble, { class: "total" }, "Ensemble"),
  );
}

function draw() {
  const episode = data.episodes[byId("episode").value];
  byId("shown").hidden = !episode;
  if (!episode) return;
  const last = episode.steps.length - 1;
  byId("step").max = last;
  const step = byId("step").valueAsNumber;
  byId("back").disabled = step === 0;
  byId("forward").disabled = step === last;
  const atLimit = step === last && episode.ensemble.viewpoints.length > episode.steps.length;
  byId("position").textContent = `Step ${step + 1} of ${last + 1}${atLimit ? ", the limit" : ""}`;
  drawMap(episode, step, episode.members[byId("alone").value]?.viewpoints ?? []);
  drawVotes(episode, step);
  drawInstruction(episode, step);
  drawEndings(episode);
}

function goTo(step) {
  byId("step").value = step;
  draw();
}

function listEpisodes() {
  const wanted = FILTERS[byId("filter").value];
  byId("episode").replaceChildren(
    ...data.episodes.flatMap((each, place) => (wanted(each) ? [new Option(`${each.id} in ${each.scan}`, place)] : [])));
  goTo(0);
}

for (const [label, wanted] of Object.entries(FILTERS)) {
  byId("filter").add(new Option(`${label} (${data.episodes.filter(wanted).length})`, label));
}
byId("alone").append(new Option("no member", ""), ...data.names.map((name, place) => new Option(`${place + 1} ${name}`, place)));
byId("filter").onchange = listEpisodes;
byId("episode").onchange = () => goTo(0);
byId("alone").onchange = byId("step").oninput = draw;
byId("back").onclick = () => goTo(byId("step").valueAsNumber - 1);
byId("forward").onclick = () => goTo(byId("step").valueAsNumber + 1);
listEpisodes();
