// The decisions file, in the format of review/decisions.py, and which actions have been downloaded.
const DOWNLOADED_KEY = `${STORAGE_PREFIX}downloaded`;
const KIND_BY_FIELD = { exists: SPURIOUS, label: WRONG_CLASS, box: LOOSE_BOX };
const NEIGHBOR_IOU = 0.5;
let downloadedVersions = new Set(readStorage(DOWNLOADED_KEY));

const getActionVersion = ({ id, undone }) => (undone ? `${id}:undone` : id);

/**
 * Return the field that each decision for `answer` is limited to. A complete answer is one decision, with scope null.
 */
function getDecisionScopes(card, answer) {
  const fields = getAnsweredFields(answer);
  if (fields.length === ANSWER_FIELDS.length) return [null];
  const editedFields = fields.filter((field) => field !== "exists");
  // A changed class or box implies that the object exists.
  const isChanged = editedFields.some((field) => !isSameField(answer, getGivenState(card), field));
  return isChanged && !card.findings.some(({ kind }) => kind === SPURIOUS) ? editedFields : fields;
}

function getAnswerName(card, state) {
  if (isSameState(state, getGivenState(card))) return "keep";
  if (card.row === OBJECT_ROW) return "add";
  return state.exists ? "change" : "delete";
}

function serializeGiven({ image, row, given: { label, box } }) {
  const [nth, of, near] = image.ranks?.[row] ?? [0, 1, 0];
  const countNeighbors = () => image.boxes.filter((other) => computeIou(box, other) > NEIGHBOR_IOU).length;
  return { label: classes[label], box, nth, of, near: row === OBJECT_ROW ? countNeighbors() : near };
}

function serializeProposal({ kind, rawConfidence, label, box, isApplied }) {
  return { kind, confidence: rawConfidence, label: classes[label], box, applied: isApplied };
}

function serializeDecisions(card, { ids, answer, replaces, action }) {
  const { image, row } = card;
  const habit = card.findings.find((finding) => finding.habit)?.habit;
  return getDecisionScopes(card, answer).map((field, index) => {
    const values = field ? selectFields(answer, [field]) : answer;
    const answerName = getAnswerName(card, { ...getGivenState(card), ...values });
    return {
      id: ids[index],
      who: action.who,
      when: action.when,
      subject: { [IMAGE_ROW]: "image", [OBJECT_ROW]: "object" }[row] ?? "annotation",
      answer: answerName,
      image: image.name,
      digest: image.digest,
      size: image.size,
      given: card.given && serializeGiven(card),
      ...(["add", "change"].includes(answerName) && {
        label: classes[values.label],
        box: values.box,
        mask: values.mask,
      }),
      proposals: card.findings.map(serializeProposal),
      replaces,
      only: KIND_BY_FIELD[field] ?? "",
      bulk: action.bulk,
      ...(action.isHabit && (field === "box" || row === OBJECT_ROW) && { habit: habit?.description }),
    };
  });
}

/** These decisions have no time, so that they do not supersede their reviewer's answers on the same annotations. */
function serializeCompletion(image, action) {
  const { name, digest, size } = image;
  return listCompletionIds(image, getCompletionId(action)).map((id, index) => ({
    id,
    who: action.who,
    when: "",
    subject: index ? "annotation" : "image",
    answer: "checked",
    image: name,
    digest,
    size,
    given: index ? serializeGiven(getCard(`${image.index}:${index - 1}`)) : null,
    bulk: true,
    complete: true,
  }));
}

function serializeShownBoxes(image) {
  const flaggedCards = image.cards.filter((card) => card.findings.length || card.issueIndices?.length);
  return [image.name, image.digest, flaggedCards.map((card) => card.given?.box ?? [0, 0, 0, 0])];
}

/** Download the ledger's decisions together with the local ones. */
function downloadDecisions() {
  const local = [...cardsByKey.values()].flatMap((card) =>
    card.localAnswers.flatMap((answer) => serializeDecisions(card, answer)),
  );
  const completions = Object.values(data.images).flatMap((image) =>
    image.localCompletions.flatMap((action) => serializeCompletion(image, action)),
  );
  const content = JSON.stringify({
    ...data.ledger,
    decisions: [...data.ledger.decisions, ...local, ...completions],
    withdrawn: [...new Set([...data.ledger.withdrawn, ...withdrawnIds])],
    shown: Object.values(data.images).map(serializeShownBoxes),
  });
  const href = URL.createObjectURL(new Blob([content], { type: "application/json" }));
  Object.assign(document.createElement("a"), { href, download: "decisions.json" }).click();
  downloadedVersions = new Set(getSortedActions().map(getActionVersion));
  writeStorage(DOWNLOADED_KEY, [...downloadedVersions]);
  hasStorageError = false;
}

/** Count the cards whose local answer or undo is not in dataset/ yet. */
function countPendingCards() {
  const undone = getSortedActions().filter(
    (action) => action.undone && isInLedger(action) && !data.ledger.withdrawn.includes(getFirstDecisionId(action)),
  );
  const answered = [...cardsByKey.values()].filter((card) => card.localAnswers.length);
  const onImages = getSortedActions().filter(
    (action) => ("completes" in action || "reopens" in action) && !action.undone && !isInLedger(action),
  );
  return new Set([...answered.map(({ key }) => key), ...[...undone, ...onImages].flatMap(getActionKeys)]).size;
}

/** Count the cards whose local answer or undo is in no downloaded file. */
function countUndownloadedCards() {
  const isMissing = (action) =>
    action.undone ? downloadedVersions.has(action.id) : !isInLedger(action) && !downloadedVersions.has(action.id);
  return new Set(getSortedActions().filter(isMissing).flatMap(getActionKeys)).size;
}
