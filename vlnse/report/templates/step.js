// What stands beside the map: a step's decision, votes and attention, and how the episode ended.
const STOPS = { chosen: "it stops", no_candidates: "it stops, with nowhere to go", move_limit: "the move limit stops it" };

function drawDecision(episode, step) {
  const places = episode.map.viewpoints;
  const [hops, target] = [step.path.length, places[step.path.at(-1)]];
  const action = step.stop_reason
    ? STOPS[step.stop_reason] + (hops ? `, and walks back to ${target}, where STOP was likeliest` : "")
    : `it chooses ${letter(chosen(step))}` + (hops > 1 ? `, which is ${hops} hops away` : "");
  const sentences = [`At ${places[episode.ensemble.viewpoints[step.at]] || "this place"}, ${action}.`];
  if (!step.stop_reason && step === episode.steps.at(-1) && !recorded) sentences.push("That is the last move that its limit allows.");
  if (step.confidence !== null) sentences.push(`Its confidence in success is ${(100 * step.confidence).toFixed(0)}%.`);
  byId("decision").textContent = [...sentences, ...(step.notes ?? [])].join(" ");
}

function drawVotes(episode, step) {
  const { vote, member_scores: members, options } = step;
  const places = episode.map.viewpoints;
  const name = (place) => (place < options.length ? [html("span", {}, letter(place)), " ", html("small", {}, places[options[place]])] : [html("span", {}, "STOP")]);
  const cell = (scores, place) =>
    html("td", { class: scores[place] === Math.max(...scores) ? "best" : "" }, scores[place].toFixed(2));
  byId("votes").replaceChildren(
    html("tr", {}, html("th", {}, "choice"), html("th", {}, episode.vote === "sum" ? "sum" : "mean probability"),
      ...members.map((_, place) => html("th", {}, number(place)))),
    ...vote.map((_, place) =>
      html("tr", { class: place === chosen(step) ? "taken" : "" }, html("th", {}, ...name(place)),
        ...[vote, ...members].map((scores) => cell(scores, place)))),
  );
  byId("voters").replaceChildren(...episode.names.map((each, place) => html("span", {}, number(place), " ", each)));
}

function drawInstruction({ words }, attention) {
  const most = Math.max(...attention) || 1;
  const shade = (place) => `background: rgba(255, 190, 40, ${(attention[place] ?? 0) / most})`;
  byId("instruction").replaceChildren(...spaced(words.map((word, place) => html("span", { style: shade(place) }, word))));
  for (const each of document.querySelectorAll(".attended")) each.hidden = !attention.length;
  byId("attention").replaceChildren(...spaced(attention.map((share, place) =>
    html("span", {}, words[place], "\u00a0", html("small", {}, `${(100 * share).toFixed(1)}%`)))));
}

function drawFacts(episode) {
  const rows = [["id", episode.id], ...episode.facts];
  byId("endings").replaceChildren(...rows.map(([name, fact]) => html("tr", {}, html("th", {}, name), html("td", { class: "text" }, fact))));
}

function drawEndings(episode) {
  const row = (walk, attributes, ...name) =>
    html("tr", attributes, html("th", {}, ...name),
      html("td", { class: walk.success ? "" : "failed" }, walk.success ? "succeeds" : "fails"),
      html("td", {}, walk.moves), html("td", {}, walk.error.toFixed(1)));
  byId("endings").replaceChildren(
    html("tr", {}, ...["", "", "moves", "m from the goal"].map((label) => html("th", {}, label))),
    ...episode.members.map((walk, place) => row(walk, {}, number(place), " ", episode.names[place])),
    row(episode.ensemble, { class: "total" }, "Ensemble"),
  );
}
