// In the audit of a merge: each labelling's answer on a card, and the panels of reliability and agreement.
const MAX_AGREEMENT_ROWS = 100;
const answersByCardKey = new Map();

data.answers?.forEach((answers, index) => {
  const [imageIndex, row, memberIndices] = data.cards[index];
  const key = row === OBJECT_ROW ? `f${memberIndices[0]}` : `${imageIndex}:${row}`;
  const parseAnswer = ([labelling, label, box]) => ({
    name: summary.consensus.labellings[labelling].name,
    state: { exists: label !== null, label, box },
  });
  if (answers.length) answersByCardKey.set(key, answers.map(parseAnswer));
});

function getLabellingAnswers(card) {
  return answersByCardKey.get(card.key) ?? [];
}

/** Return the decision that makes `card` equal to `state`, within the fields that `apply` can write. */
function getLabellingDecision(card, { exists, label, box }) {
  if (!exists) return { ...getGivenState(card), exists };
  return isDetection && canEditField(card, "box") ? { exists, label, box, mask: null } : { exists, label };
}

/** Draw one figure for each labelling. A click on its caption takes that answer as the decision. */
function createLabellingFigures(entry, viewBox) {
  const { card } = entry;
  const figures = getLabellingAnswers(card).map(({ name, state }) => {
    const text = state.exists ? classes[state.label] : "no box";
    const cells = [createElement("span", "muted name", `\u200e${name}\u200e`), createElement("b", "", text)];
    const button = createButton("", () => entry.edit(getLabellingDecision(card, state)), ...cells);
    const isAllowed = canEditField(card, "exists") && (!state.exists || canAssignClass(card, state.label));
    setEnabled(setTitle(button, `Take the answer of ${name}: ${text}`), isAllowed && !isClosed(card));
    if (!isDetection) return createElement("figure", "", button);
    const overlays = state.exists ? [createBoxOutline(state.box, "labelling")] : [];
    const frame = createFrame(card.image, viewBox, overlays, () => openEditor(card));
    return createElement("figure", "", frame, button);
  });
  return figures.length ? [createElement("div", "labellings", ...figures)] : [];
}

function appendPanel(id, title, ...rows) {
  const panel = createElement("section", "", createElement("h2", "", title), createElement("div", "rows", ...rows));
  getElement("panels").append(Object.assign(panel, { id }));
}

function renderConsensus({ labellings, classes: agreements }) {
  const createRow = (tag, cells) => createElement("tr", "", ...cells.map((cell) => createElement(tag, "", cell)));
  const formatRate = (rate) => (rate === null ? "unknown" : formatPercent(rate));
  const header = createRow("th", ["", ...Object.keys(labellings[0].noise)]);
  const rows = labellings.map(({ name, noise }) => createRow("td", [name, ...Object.values(noise).map(formatRate)]));
  appendPanel("reliability", "Estimated errors by labelling", createElement("table", "", header, ...rows));
  const bars = agreements
    .filter(({ objects }) => objects)
    .sort((first, second) => first.agreement - second.agreement)
    .slice(0, MAX_AGREEMENT_ROWS)
    .map(({ name, agreement }) =>
      createBarRow(name, [[MISSING, agreement]], formatPercent(agreement), { class: classes.indexOf(name) }),
    );
  appendPanel("agreement", "Agreement by class", ...bars);
}
