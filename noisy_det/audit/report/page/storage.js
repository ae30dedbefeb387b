// The decisions made in this browser. An action is one undoable step, with an item for each card that it answers.
// Each action has its own localStorage key, so that two tabs never overwrite each other.
// An item is stored as [card key, exists, label, box, replaced ids, mask, answered fields]; the last three are
// optional. An action may also have `isHabit`, or the index of an image that it `completes`, or one that it `reopens`
// with the decision ids that it `withdraws`.
const STORAGE_PREFIX = `noisy-det:${data.run}:`;
const ACTION_PREFIX = `${STORAGE_PREFIX}action:`;
const REVIEWER_KEY = "noisy-det:reviewer";
const ledgerIds = new Set(data.ledger.decisions.map(({ id }) => id));
const actionsById = new Map();
const withdrawnIds = new Set();
const generateId = () => [...crypto.getRandomValues(new Uint32Array(2))].map((part) => part.toString(36)).join("");
// Two reviewers who give no name must not count as one.
const fallbackName = readStorage(REVIEWER_KEY)?.fallback ?? `reviewer-${generateId().slice(0, 6)}`;
let hasStorageError = false;

function readStorage(key) {
  try {
    return JSON.parse(localStorage.getItem(key));
  } catch {
    return null;
  }
}

/** Return whether `value` was stored. */
function writeStorage(key, value) {
  try {
    localStorage.setItem(key, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

function listStorageKeys() {
  try {
    return Object.keys(localStorage);
  } catch {
    return []; // Storage is disabled. The first decision reports it.
  }
}

function saveAction(action) {
  actionsById.set(action.id, action);
  if (!writeStorage(ACTION_PREFIX + action.id, action)) hasStorageError = true;
}

function loadActions() {
  for (const key of listStorageKeys()) {
    const action = key.startsWith(ACTION_PREFIX) && readStorage(key);
    // An undo that could not be stored is newer than the stored action.
    if (action && !actionsById.get(action.id)?.undone) actionsById.set(action.id, action);
  }
  for (const card of cardsByKey.values()) card.localAnswers = [];
  for (const image of Object.values(data.images)) image.localCompletions = [];
  withdrawnIds.clear();
  getSortedActions().forEach(attachAction);
}

function getSortedActions() {
  return [...actionsById.values()].sort((first, second) => (first.when < second.when ? -1 : 1));
}

const getCompletionId = (action) => `${action.id}-complete`;
const getFirstDecisionId = (action) => ("completes" in action ? getCompletionId(action) : `${action.id}-0`);

function isInLedger(action) {
  return (
    action.withdraws?.every((id) => data.ledger.withdrawn.includes(id)) ?? ledgerIds.has(getFirstDecisionId(action))
  );
}

/** Return the keys of the cards that `action` concerns. */
function getActionKeys(action) {
  const imageIndex = action.completes ?? action.reopens;
  return imageIndex === undefined ? action.items.map(([key]) => key) : [`${imageIndex}:${IMAGE_ROW}`];
}

/** Return the ids of the decisions that mark `image` complete under `id`: that on the image, then one for each row. */
function listCompletionIds(image, id) {
  return [id, ...image.boxes.map((_, row) => `${id}-${row}`)];
}

function attachCompletion(action) {
  const image = data.images[action.completes];
  if (!action.undone) action.withdraws?.forEach((id) => withdrawnIds.add(id));
  if (!image) return;
  if (action.undone) listCompletionIds(image, getCompletionId(action)).forEach((id) => withdrawnIds.add(id));
  else if (!isInLedger(action)) image.localCompletions.push(action);
}

function attachAction(action) {
  attachCompletion(action);
  action.items.forEach(([key, exists, label, box, replaces = [], mask, fields], index) => {
    const card = getCard(key);
    if (!card) return;
    const state = { exists: !!exists, label: label ?? card.given?.label, box: box ?? card.given?.box, mask };
    const answer = fields ? selectFields(state, fields) : state;
    const ids = getDecisionScopes(card, answer).map((_, part) => `${action.id}-${index}${part ? `.${part}` : ""}`);
    if (action.undone) ids.forEach((id) => withdrawnIds.add(id));
    else if (!ledgerIds.has(ids[0])) card.localAnswers.push({ ids, answer, replaces, action });
  });
}

/** Merge `newAnswer` into the previous answer on `card`, which the returned item replaces. */
function encodeItem(card, newAnswer) {
  const answer = { ...getAnswer(card), ...newAnswer };
  const { exists, label, box, mask } = { ...getState(card), ...newAnswer };
  const replaces = [
    ...getReplaceableDecisions(card).map(({ id }) => id),
    ...card.localAnswers.flatMap(({ ids }) => ids),
  ];
  const fields = getAnsweredFields(answer);
  const isPartial = card.row >= 0 && answer.exists !== false && fields.length < ANSWER_FIELDS.length && isDetection;
  const item = [card.key, +exists, label ?? null, box && !isSameBox(box, card.given.box) ? box : null];
  if (isPartial) return [...item, replaces, mask ?? null, fields];
  if (mask) return [...item, replaces, mask];
  return replaces.length ? [...item, replaces] : item;
}

/**
 * Store one action. `changes` has [card, answer] pairs, `isBulk` says that they were not reviewed one by one, and
 * `fields` are the action's optional ones.
 */
function recordAction(changes, isBulk = false, fields = {}) {
  const items = changes.map(([card, answer]) => encodeItem(card, answer));
  // Timestamps order the actions, so they must increase even within a millisecond or after a clock change.
  const lastTime = Date.parse(getSortedActions().at(-1)?.when ?? 0);
  const when = new Date(Math.max(Date.now(), lastTime + 1)).toISOString();
  const action = { id: generateId(), who: saveReviewerName(), when, bulk: isBulk, items, ...fields };
  for (const [card] of changes) clearInput(card);
  saveAction(action);
  attachAction(action);
}

function findUndoableAction() {
  return getSortedActions().findLast((action) => !action.undone && !isInLedger(action));
}

/** Undo the last action that is not in dataset/ yet, and return it, or null. */
function undoLastAction() {
  const action = findUndoableAction();
  if (!action) return null;
  saveAction({ ...action, undone: true });
  loadActions();
  return action;
}

/** Store the text of the name field, and return the name that signs new decisions. */
function saveReviewerName() {
  const name = getElement("reviewer").value.trim();
  if (name !== readStorage(REVIEWER_KEY)?.name) writeStorage(REVIEWER_KEY, { name, fallback: fallbackName });
  return name || fallbackName;
}

/** Import the unapplied decisions that a page of format 1 stored in this browser. */
function importFormat1Decisions() {
  const [auditId, findingIndices] = data.inherited ?? [];
  if (!auditId || readStorage(`${STORAGE_PREFIX}inherited`)) return;
  const stored = Object.entries(readStorage(`noisy-det:${auditId}`) ?? {}).filter(
    ([index]) => findingIndices[index] >= 0,
  );
  const acceptance = new Map(stored.map(([index, isAccepted]) => [findings[findingIndices[index]], isAccepted]));
  const unapplied = stored.filter(
    ([index, isAccepted]) => !ledgerIds.has(`${auditId}-${index}-${isAccepted ? "yes" : "no"}`),
  );
  const changes = [...new Set(unapplied.map(([index]) => findings[findingIndices[index]].card))].map((card) => {
    const isCorrected = card.findings.some((finding) => acceptance.get(finding));
    const isAccepted = (finding) =>
      acceptance.get(finding) ?? (finding.isApplied && !(isCorrected && finding.kind === SPURIOUS));
    return [card, applyFindings(getGivenState(card), card.findings.filter(isAccepted))];
  });
  if (changes.length) recordAction(changes);
  if (!hasStorageError) writeStorage(`${STORAGE_PREFIX}inherited`, true);
}
