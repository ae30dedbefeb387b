// The data that report/html.py embeds, as images, findings and cards.
// A card is the subject of a decision: an annotation, an object without one, or a whole image.
const data = JSON.parse(document.getElementById("data").textContent);
const { summary, classes, kinds } = data;
const [WRONG_CLASS, LOOSE_BOX, SPURIOUS, MISSING, LOOSE_MASK] = kinds;
const OBJECT_ROW = -1;
const IMAGE_ROW = -2;
const LIKELY_CONFIDENCE = 0.5;
const FIELD_BY_KIND = {
  [WRONG_CLASS]: "label",
  [LOOSE_BOX]: "box",
  [LOOSE_MASK]: "box",
  [SPURIOUS]: "exists",
  [MISSING]: "exists",
};
const isDetection = summary.task === "detection";
const newIndices = new Set(data.new);
const splits = [...new Set(Object.values(data.images).map((image) => image.split ?? ""))].sort();

for (const [index, image] of Object.entries(data.images))
  Object.assign(image, { index: +index, cards: [], localCompletions: [] });
const habitsByKey = new Map();
const findings = data.findings.map(parseFinding);
const cardsByKey = new Map();
data.cards.forEach(parseCard);

function parseFinding([kindIndex, confidence, rawConfidence, box, label, isApplied, isBlocked, mask, habit], index) {
  const kind = kinds[kindIndex];
  const flags = { isApplied: !!isApplied, isBlocked: !!isBlocked, isNew: newIndices.has(index) };
  return {
    kind,
    field: FIELD_BY_KIND[kind],
    confidence,
    rawConfidence,
    box,
    label,
    mask: mask ?? undefined,
    ...flags,
    habit: getHabit(kind, label, habit),
  };
}

/** Return the habit with this description, creating it on first use, or undefined if there is no description. */
function getHabit(kind, label, description) {
  if (!description) return undefined;
  const key = `${kind}:${label}:${description}`;
  const title = `${classes[label]}: ${description}`;
  if (!habitsByKey.has(key)) habitsByKey.set(key, { key, kind, description, title, findings: [], cards: new Set() });
  return habitsByKey.get(key);
}

/** A rerun has no finding on a decided member, which then belongs to its habit through that decision. */
function addToHabits(card) {
  for (const finding of card.findings.filter(({ habit }) => habit)) {
    finding.habit.findings.push(finding);
    finding.habit.cards.add(card);
  }
  const kind = card.row === OBJECT_ROW ? MISSING : LOOSE_BOX;
  if (!card.findings.some((finding) => finding.kind === kind))
    for (const { habit } of card.resolution?.decisions ?? []) getHabit(kind, card.given.label, habit)?.cards.add(card);
}

function parseCard([imageIndex, row, memberIndices, errorProbability, topClasses, resolution]) {
  const image = data.images[imageIndex];
  if (row === IMAGE_ROW)
    return Object.assign(getCard(`${imageIndex}:${row}`), { issueIndices: memberIndices, resolution });
  const cardFindings = memberIndices.map((index) => findings[index]);
  let card;
  if (row >= 0) {
    card = getCard(`${imageIndex}:${row}`);
  } else if (cardFindings.length) {
    card = createCard(`f${memberIndices[0]}`, image, row, { label: cardFindings[0].label, box: cardFindings[0].box });
  } else {
    const [className, box] = resolution.given;
    card = getObjectCard(
      image,
      classes.includes(className) ? classes.indexOf(className) : resolution.answer.label,
      box,
    );
  }
  for (const finding of cardFindings) finding.card = card;
  addToHabits(Object.assign(card, { findings: cardFindings, errorProbability, topClasses, resolution }));
}

/** `key` is stored in the browser with each decision, so its format must not change. */
function createCard(key, image, row, given) {
  const card = {
    key,
    image,
    row,
    given,
    findings: [],
    errorProbability: 0,
    topClasses: [],
    resolution: null,
    localAnswers: [],
  };
  cardsByKey.set(key, card);
  image.cards.push(card);
  return card;
}

/** Return the card for `key`, creating it on first use, or null if the page lacks its image. */
function getCard(key) {
  if (cardsByKey.has(key)) return cardsByKey.get(key);
  const [imageIndex, rowText, label, box] = key.split(":");
  const image = data.images[imageIndex];
  const row = +rowText;
  if (!image) return null;
  if (row === OBJECT_ROW) return createCard(key, image, row, { label: +label, box: box.split(",").map(Number) });
  return createCard(key, image, row, row === IMAGE_ROW ? null : { label: image.labels[row], box: image.boxes[row] });
}

function getObjectCard(image, label, box) {
  return getCard(`${image.index}:${OBJECT_ROW}:${label}:${box}`);
}

function getImageCard(image) {
  return getCard(`${image.index}:${IMAGE_ROW}`);
}

/** Return the value of the `--group-by` field for `card`, or undefined if the audit has no such field. */
function getFieldValue({ image, row }) {
  return image.rowFieldValues?.[row] ?? image.fieldValue;
}

function canAddObject(image) {
  return isDetection && !image.isLocked && data.addableLabels.length > 0;
}

/** Return whether a new box repeats a shape that is never edited or added again. */
function repeatsIgnoredRegion(image, box) {
  const regions = [...(image.ignoredRegions ?? []), ...(image.lockedRows ?? []).map((row) => image.boxes[row])];
  return regions.some((region) => computeIou(box, region) >= data.ignoredRegionIou);
}

/** Return whether `apply` can give `card` the class `label`. These are the rules of findings.py. */
function canAssignClass(card, label) {
  const { image, row } = card;
  const isExcluded = image.excludedLabels?.includes(label);
  if (!canEditField(card, "label") || image.validLabels?.[row]?.includes(label) === false) return false;
  if (row !== OBJECT_ROW) return !isExcluded || image.labels.includes(label);
  return !isExcluded && (!!getEditBase(card).mask || data.addableLabels.includes(label));
}

/** Return whether `apply` can write a change to `field` (exists, label or box) of `card`. */
function canEditField({ image, row, findings: [finding] }, field) {
  if (image.isLocked || image.lockedRows?.includes(row)) return false;
  if (row !== OBJECT_ROW) return field !== "box" || (isDetection && !image.fixedRows?.includes(row));
  return field === "box" || !finding ? canAddObject(image) : !finding.isBlocked;
}
