// What Accept would record for a card: the proposals that are checked by default, and the reviewer's unrecorded input.
// That input is `card.edits` (an answer, from checkboxes) and `card.classQuery` (the text in the class field).
const LOCKED_MESSAGE = "This annotation cannot be edited.";

const isLikely = ({ isApplied, confidence }) => isApplied || confidence >= LIKELY_CONFIDENCE;
const hasInput = (card) => !!(card.edits || card.classQuery);

function clearInput(card) {
  delete card.edits;
  delete card.classQuery;
}

/** Return the index of the only class that matches `query`, or -1. */
function findClass(query) {
  const text = query.trim().toLowerCase();
  const predicates = [
    (name) => name === query,
    (name) => name.toLowerCase() === text,
    (name) => name.toLowerCase().startsWith(text),
    (name) => name.toLowerCase().includes(text),
  ];
  const matches = predicates
    .map((predicate) => [...classes.keys()].filter((label) => predicate(classes[label])))
    .find((labels) => labels.length);
  return text && matches?.length === 1 ? matches[0] : -1;
}

function getInputAnswer(card) {
  const label = card.classQuery ? findClass(card.classQuery) : -1;
  return { ...card.edits, ...(label >= 0 && { exists: true, label }) };
}

function describeForbiddenClass(card, label) {
  return canEditField(card, "label")
    ? `The data set does not allow the class “${classes[label]}” here.`
    : LOCKED_MESSAGE;
}

/** Return why the input on `card` cannot be recorded, or null. */
function getInputError(card) {
  if (card.classQuery && findClass(card.classQuery) < 0) return `“${card.classQuery}” matches no class, or several.`;
  const { exists, label } = getInputAnswer(card);
  return exists && label !== undefined && !canAssignClass(card, label) ? describeForbiddenClass(card, label) : null;
}

/** Return the findings that Accept and Reject answer: those of the filtered kind, or all if the card has none of it. */
function getScopedFindings(card) {
  const matching = card.findings.filter(matchesKindFilter);
  return matching.length ? matching : card.findings;
}

/** Return the fields of a state that Accept and Reject record. */
function getScopedFields(card) {
  const scoped = getScopedFindings(card);
  return scoped.length < card.findings.length ? scoped.map(({ field }) => field) : ANSWER_FIELDS;
}

/** The likely proposals are checked by default. On a card with no answer yet, so is the one that it is listed for. */
function getDefaultFindings(card) {
  const candidates = getScopedFindings(card).filter((finding) => isUndecided(finding) && !finding.isBlocked);
  const primary = candidates.find(matchesFindingFilters) ?? candidates[0];
  const allowsUnlikely = getStatus(card) === "undecided" || getScopedFindings(card).length < card.findings.length;
  return candidates.filter((finding) => {
    return finding === primary
      ? allowsUnlikely || isLikely(finding)
      : finding.isApplied || (isLikely(finding) && finding.kind !== SPURIOUS);
  });
}

function getDraft(card) {
  const checked = getStatus(card) === "conflict" ? [] : getDefaultFindings(card);
  const state = checked.length ? applyFindings({ ...getState(card), exists: true }, checked) : getState(card);
  return { ...state, ...getInputAnswer(card) };
}

/** Return the answer that Accept records. */
function getDraftAnswer(card) {
  return { ...selectFields(getDraft(card), ["exists", ...getScopedFields(card)]), ...getInputAnswer(card) };
}

/** Return the state that a class key or a drag starts from. It includes no proposal that is only checked by default. */
function getEditBase(card) {
  const [finding] = card.findings;
  const state = getState(card);
  return {
    ...state,
    ...(finding?.kind === MISSING && !state.exists && selectFields(finding, ["box"])),
    ...getInputAnswer(card),
  };
}

function isChecked(finding, draft) {
  return (draft.exists || finding.kind === SPURIOUS) && isSameState(draft, applyFindings(draft, [finding]));
}

function toggleFinding(finding) {
  const { card } = finding;
  const answer = isChecked(finding, getDraft(card))
    ? getRejectingAnswer(finding)
    : { exists: true, ...getProposedAnswer(finding) };
  card.edits = { ...getInputAnswer(card), ...answer };
  delete card.classQuery;
}
