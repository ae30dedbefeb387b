// What has been decided about a card.
// A state is { exists, label, box }, with `mask` if the mask is new. An answer is the part of a state that a
// reviewer has decided.
const ANSWER_FIELDS = ["exists", "label", "box"];
const AGREEMENT_IOU = 0.8; // As in review/resolution.py.

const isSameMask = (first, second) => first?.[0] === second?.[0];
const getGivenState = (card) => ({ exists: card.row !== OBJECT_ROW, ...card.given });
const getAnsweredFields = (answer) => ANSWER_FIELDS.filter((field) => field in answer);

function isSameField(first, second, field) {
  if (field !== "box") return first[field] === second[field];
  return isSameBox(first.box, second.box) && isSameMask(first.mask, second.mask);
}

function isSameState(first, second) {
  if (first.exists !== second.exists) return false;
  return !first.exists || !first.box || (isSameField(first, second, "label") && isSameField(first, second, "box"));
}

/** A mask belongs to the field `box`. */
function selectFields(state, fields) {
  const answer = Object.fromEntries(fields.map((field) => [field, state[field]]));
  return "box" in answer ? { ...answer, mask: state.mask } : answer;
}

/** Return the answer that accepts a finding, and no other. */
function getProposedAnswer({ kind, field, label, box, mask }) {
  if (kind === SPURIOUS) return { exists: false };
  return kind === MISSING ? { exists: true, label, box, mask } : selectFields({ label, box, mask }, [field]);
}

/** Return the answer that rejects a finding, and no other. */
function getRejectingAnswer({ card, kind, field }) {
  return kind === MISSING ? getGivenState(card) : selectFields(getGivenState(card), [field]);
}

function applyFindings(state, acceptedFindings) {
  return Object.assign({}, state, ...acceptedFindings.map(getProposedAnswer));
}

/** Return the ledger's resolution for `card`, or null if all of its decisions have been undone in this browser. */
function getResolution(card) {
  return card.resolution?.decisions.some(({ id }) => !withdrawnIds.has(id)) ? card.resolution : null;
}

/**
 * A proposed object can be settled by a decision on a nearby annotation, which an answer on the object must not
 * replace.
 */
function getReplaceableDecisions(card) {
  return (card.resolution?.decisions ?? []).filter(({ subject }) => card.row !== OBJECT_ROW || subject === "object");
}

function getAnswer(card) {
  return card.localAnswers.at(-1)?.answer ?? getResolution(card)?.answer ?? {};
}

/** Return what dataset/ will contain once the local answers are applied. */
function getState(card) {
  return {
    ...applyFindings(
      getGivenState(card),
      card.findings.filter((finding) => finding.isApplied),
    ),
    ...getAnswer(card),
  };
}

/** In classification, deleting the only annotation removes the image. */
function isImageRemoved(image) {
  const isDeleted = (row) => {
    const card = cardsByKey.get(`${image.index}:${row}`);
    return !!card && getAnswer(card).exists === false;
  };
  return isDeleted(IMAGE_ROW) || (!isDetection && isDeleted(0));
}

/** Return whether the image of `card` was removed by a decision on another card. */
function isClosed(card) {
  return isImageRemoved(card.image) && !(getAnswer(card).exists === false && (card.row === IMAGE_ROW || !isDetection));
}

/** Return the ids of the decisions in effect that mark `image` complete. */
function getCompletionIds(image) {
  const localIds = image.localCompletions.map(getCompletionId);
  return [...(image.completionIds ?? []), ...localIds].filter((id) => !withdrawnIds.has(id));
}

const isImageComplete = (image) => getCompletionIds(image).length > 0;

/** Return whether the answer on the box of `card`, or on its existence as an object, was given for a whole habit. */
function hasHabitAnswer(card) {
  if (card.localAnswers.length) return !!card.localAnswers.at(-1).action.isHabit;
  return !!getResolution(card)?.decisions.some(({ habit }) => habit);
}

function isUndecided({ card, field }) {
  if (isImageComplete(card.image)) return false;
  const answer = getAnswer(card);
  return !(field in answer || answer.exists === false || getResolution(card)?.isVerified || isImageRemoved(card.image));
}

/** Return { who, when, answer } for each reviewer whose answer on `card` has not been replaced. */
function getReviewerAnswers(card) {
  const local = card.localAnswers.at(-1);
  const isReplaced = ({ id, who }) => withdrawnIds.has(id) || local?.replaces.includes(id) || who === local?.action.who;
  const decisions = getReplaceableDecisions(card).filter((decision) => !isReplaced(decision));
  const answers = [...Map.groupBy(decisions, ({ id, who, when }) => (when ? who : id)).values()].map((group) => {
    return { ...group.at(-1), answer: Object.assign({}, ...group.map(({ answer }) => answer)) };
  });
  return local ? [...answers, { who: local.action.who, when: local.action.when, answer: local.answer }] : answers;
}

/** Return the fields on which the reviewers of `card` disagree. */
function getDisputedFields(card) {
  if (!getResolution(card) || !(card.localAnswers.length || card.resolution.isDisputed)) return [];
  const answers = getReviewerAnswers(card).map(({ answer }) => ({ exists: true, ...answer }));
  const hasMaskProposal = card.findings.some(({ kind }) => kind === LOOSE_MASK);
  const disagree = (first, second, field) => {
    if (field !== "box") return first[field] !== second[field];
    return computeIou(first.box, second.box) < AGREEMENT_IOU || (hasMaskProposal && !first.mask !== !second.mask);
  };
  return ANSWER_FIELDS.filter((field) => {
    const relevant = answers.filter((answer) => answer[field] !== undefined && (field === "exists" || answer.exists));
    return relevant.some((answer) => disagree(answer, relevant.at(-1), field));
  });
}

/** Return conflict, closed, complete, undecided, partial, pending (decided in this browser) or done (in dataset/). */
function getStatus(card) {
  const isPending = card.localAnswers.length > 0;
  if (isClosed(card)) return "closed";
  if (isPending ? getDisputedFields(card).length : getResolution(card)?.isDisputed) return "conflict";
  const hasAnswer = getAnsweredFields(getAnswer(card)).length > 0;
  if (card.findings.some(isUndecided)) return hasAnswer ? "partial" : "undecided";
  if (isPending) return "pending";
  if (card.given && !hasAnswer && isImageComplete(card.image)) return "complete";
  return hasAnswer || (card.given && getResolution(card)) ? "done" : "undecided";
}

/** Return the probability that dataset/ is wrong in an undecided finding of `card`. */
function getErrorProbability(card) {
  const undecided = card.findings.filter(isUndecided);
  if (!undecided.length) return 0;
  if (!card.localAnswers.length) return card.errorProbability;
  return (
    1 - undecided.reduce((product, { confidence, isApplied }) => product * (isApplied ? confidence : 1 - confidence), 1)
  );
}
