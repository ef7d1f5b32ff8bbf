// What stands beside the map: a step's decision, votes and attention, and how the episode ended.
const STOPS = { chosen: "it stops", no_candidates: "it stops, with nowhere to go", move_limit: "the move limit stops it" };

// `link` gives the address of one of its steps.
function drawSummary(episode, link) {
  const [{ success, error }, parting] = [episode.ensemble, departure(episode)];
  byId("name").textContent = episode.id;
  byId("outcome").className = recorded ? "" : success ? "succeeded" : "failed";
  byId("outcome").textContent = recorded
    ? `Outcome: ${new Map(episode.facts).get("outcome")}.`
    : `${success ? "Succeeds" : "Fails"}, ${error.toFixed(1)} m from the goal.`
      + (episode.target ? ` It is asked for object ${episode.target}, and names ${episode.ensemble.named ?? "none"}.` : "");
  byId("departure").hidden = recorded;
  byId("departure").replaceChildren(
    parting ? html("a", { href: link(parting.step) }, `It ${parting.how} at step ${parting.step}.`) : "It keeps to the true path.");
}

function drawDecision(episode, step) {
  const places = episode.map.viewpoints;
  const [hops, target] = [step.path.length, places[step.path.at(-1)]];
  const action = step.stop_reason
    ? STOPS[step.stop_reason] + (hops ? `, and walks back to ${target}, where STOP was likeliest` : "")
    : `it chooses ${letter(chosen(step))}` + (hops > 1 ? `, which is ${hops} hops away` : "");
  const sentences = [`At ${places[episode.ensemble.viewpoints[step.at]] || "this place"}, ${action}.`];
  const objects = Object.entries(step.objects).sort(([, one], [, other]) => other - one);
  const best = objects.slice(0, 3).map(([id, score]) => `${id} (${score.toFixed(2)})`);
  if (step.named) sentences.push(`It names object ${step.named}.`);
  if (best.length) sentences.push(`Objects in view: ${best.join(", ")}${objects.length > 3 ? ` and ${objects.length - 3} more` : ""}.`);
  const parting = departure(episode);
  const isParting = step === episode.steps[parting?.step - 1];
  if (isParting) {
    const right = step.options.indexOf(parting.next);
    sentences.push(`Here it ${parting.how}${right < 0 ? "" : `, which goes on to ${letter(right)}`}.`);
  }
  byId("decision").className = isParting ? "note parting" : "";
  if (!step.stop_reason && step === episode.steps.at(-1) && !recorded) sentences.push("That is the last move that its limit allows.");
  if (step.confidence !== null) sentences.push(`Its confidence in success is ${(100 * step.confidence).toFixed(0)}%.`);
  byId("decision").textContent = [...sentences, ...(step.notes ?? [])].join(" ");
}

function drawVotes(episode, step) {
  const { vote, member_scores: members, options } = step;
  const places = episode.map.viewpoints;
  const name = (place) => {
    if (place === options.length) return [html("span", {}, "STOP")];
    const level = otherFloor(episode.map, episode.ensemble.viewpoints[step.at], options[place]);
    return [html("span", {}, letter(place)), " ", html("small", {}, places[options[place]]), html("div", { class: "level" }, level)];
  };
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
  byId("endings").replaceChildren(...episode.facts.map(([name, fact]) => html("tr", {}, html("th", {}, name), html("td", { class: "text" }, fact))));
}

function drawEndings(episode) {
  const row = (walk, attributes, ...name) =>
    html("tr", attributes, html("th", {}, ...name),
      html("td", { class: walk.success ? "" : "failed" }, walk.success ? "succeeds" : "fails"),
      html("td", {}, walk.moves), html("td", {}, walk.error.toFixed(1)),
      ...(episode.target ? [html("td", { class: walk.named === episode.target ? "" : "failed" }, walk.named ?? "none")] : []));
  byId("endings").replaceChildren(
    html("tr", {}, ...["", "", "moves", "m from the goal", ...(episode.target ? ["object"] : [])].map((label) => html("th", {}, label))),
    ...episode.members.map((walk, place) => row(walk, {}, number(place), " ", episode.names[place])),
    row(episode.ensemble, { class: "total" }, "Ensemble"),
  );
}
