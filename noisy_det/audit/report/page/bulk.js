// Answering many findings at once: Accept all, Reject all, and rejecting the findings similar to one.
// A plan is { changes, findings }: the [card, answer] pairs to record, and the findings that they answer.
const MAX_SIMILAR_SIZE_RATIO = 1.5;
const MIN_SIMILAR_COSINE = 0.7;

/** Unlikely proposals are accepted in bulk only if the reviewer has chosen both a kind and a confidence. */
function isAcceptableInBulk(finding) {
  return !finding.isBlocked && (isLikely(finding) || !!(filters.kind && filters.confidence));
}

/** A deletion excludes the other edits of its annotation. */
function selectCompatibleFindings(card, candidates) {
  const deletion = candidates.find(({ kind }) => kind === SPURIOUS);
  if (deletion && (deletion.isApplied || deletion === candidates[0])) return [deletion];
  return card.row >= 0 && !getState(card).exists ? [] : candidates.filter((finding) => finding !== deletion);
}

/** Plan to accept or reject `candidates`, which are findings of `card`, and to leave its other findings as they are. */
function planFindingAnswers(card, candidates, isAccept) {
  if (!candidates.length || getStatus(card) === "conflict") return { changes: [], findings: [] };
  if (isAccept && hasInput(card)) {
    return getInputError(card)
      ? { changes: [], findings: [] }
      : { changes: [[card, getDraftAnswer(card)]], findings: candidates };
  }
  const answered = isAccept ? selectCompatibleFindings(card, candidates.filter(isAcceptableInBulk)) : candidates;
  const answer = Object.assign({}, ...answered.map(isAccept ? getProposedAnswer : getRejectingAnswer));
  return { changes: answered.length ? [[card, answer]] : [], findings: answered };
}

function mergePlans(plans) {
  return {
    changes: [...new Map(plans.flatMap(({ changes }) => changes))],
    findings: plans.flatMap((plan) => plan.findings),
  };
}

function describePlan(plan, isAccept) {
  const verb = isAccept ? "Accept" : "Reject";
  if (!plan.findings.length) {
    const removalCount = countRemovals(plan.changes);
    return isAccept
      ? `Remove ${formatCount(removalCount, "image")} from dataset/?`
      : `Keep ${formatCount(plan.changes.length, "image")}?`;
  }
  const countsByKind = [...Map.groupBy(plan.findings, ({ kind }) => kind)].map(
    ([kind, group]) => `${formatNumber(group.length)} ${kind}`,
  );
  const appliedCount = plan.findings.filter(({ isApplied }) => isApplied).length;
  const unlikelyCount = plan.findings.filter((finding) => !isLikely(finding)).length;
  const listedCount = list.entries
    .flatMap((entry) => entry.card?.findings ?? [])
    .filter((finding) => isUndecided(finding) && matchesFindingFilters(finding)).length;
  const threshold = formatConfidence(LIKELY_CONFIDENCE);
  const lines = [`${verb} ${formatCount(plan.findings.length, "finding")}: ${countsByKind.join(", ")}?`];
  if (appliedCount)
    lines.push(
      `${isAccept ? "Already applied" : "Applied corrections that this reverts"}: ${formatNumber(appliedCount)}.`,
    );
  if (isAccept && unlikelyCount) lines.push(`With a confidence under ${threshold}: ${formatNumber(unlikelyCount)}.`);
  if (listedCount > plan.findings.length)
    lines.push(
      `Skipped (under ${threshold}, not editable, or excluded by another edit): ${formatNumber(listedCount - plan.findings.length)}.`,
    );
  return lines.join("\n");
}

function answerAll(isAccept) {
  const plan = mergePlans(list.entries.map((entry) => entry.planBulkAction(isAccept)));
  if (!plan.changes.length)
    return showToast(`This list has no undecided ${isAccept ? "likely proposal to accept" : "finding to reject"}.`);
  if (!confirm(`${describePlan(plan, isAccept)}\nOne undo reverts this.`)) return;
  for (const group of imageGroups.filter(({ kind }) => kind === filters.kind)) group.removalByCard.clear();
  commitChanges(plan.changes, true);
}

/** Return the displacement of each edge, relative to the size of the given box. */
function getEdgeOffsets({ box, card: { given } }) {
  const size = getBoxSize(given.box);
  return box.map((edge, index) => (edge - given.box[index]) / Math.max(size[index % 2], 1));
}

function computeCosine(first, second) {
  return (
    first.reduce((sum, value, index) => sum + value * second[index], 0) / (Math.hypot(...first) * Math.hypot(...second))
  );
}

/**
 * Loose boxes are similar if they move in the same direction, and other findings if their boxes have a similar size.
 */
function isSimilarFinding(first, second) {
  if (first.kind !== second.kind || first.label !== second.label || first.card.given.label !== second.card.given.label)
    return false;
  if (first.kind === LOOSE_BOX)
    return computeCosine(getEdgeOffsets(first), getEdgeOffsets(second)) >= MIN_SIMILAR_COSINE;
  const sides = [first, second].map(({ card }) => Math.sqrt(computeArea(card.given.box)));
  return Math.max(...sides) <= MAX_SIMILAR_SIZE_RATIO * Math.min(...sides);
}

/**
 * Plan to reject the listed findings similar to `rejected`. Rejecting a suggestion never reverts an applied
 * correction.
 */
function planSimilarRejection(rejected) {
  const isCandidate = (finding) => {
    return (
      isSimilarFinding(rejected, finding) &&
      (rejected.isApplied || !finding.isApplied) &&
      isUndecided(finding) &&
      matchesFindingFilters(finding)
    );
  };
  const cards = list.entries.flatMap(({ card }) => (card && !hasInput(card) ? [card] : []));
  return mergePlans(cards.map((card) => planFindingAnswers(card, card.findings.filter(isCandidate), false)));
}

function describeFinding({ kind, label, card }) {
  return kind === WRONG_CLASS ? `${classes[card.given.label]} → ${classes[label]}` : `${kind}, ${classes[label]}`;
}

function offerSimilarRejection(rejected) {
  const count = planSimilarRejection(rejected).findings.length;
  if (!count || isUndecided(rejected)) return;
  const button = createButton(
    "primary",
    () => rejectSimilar(rejected),
    `Reject ${formatNumber(count)} similar `,
    createElement("kbd", "", "S"),
  );
  showToast(`Rejected: ${describeFinding(rejected)}.`, Object.assign(button, { id: "reject-similar" }));
}

function rejectSimilar(rejected) {
  const plan = planSimilarRejection(rejected);
  commitChanges(plan.changes, true);
  if (plan.changes.length)
    showToast(
      `Rejected ${formatCount(plan.findings.length, "similar finding")}.`,
      createButton("undo", undoDecision, "Undo"),
    );
}
