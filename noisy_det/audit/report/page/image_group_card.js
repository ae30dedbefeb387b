// The entry for the images that repeat one reference image, or for a single image with an issue.
const COLLAPSED_IMAGE_COUNT = 16;
const MAX_UNCONFIRMED_REMOVALS = 3;
const GROUP_FIGURE_SIZE = 150; // In screen pixels.

class ImageGroupEntry extends Entry {
  /** `reference` is the image that the others repeat, if any. */
  constructor(key, kind, reference, image) {
    super();
    Object.assign(this, {
      key,
      kind,
      reference,
      image,
      cards: [],
      findings: [],
      isExpanded: false,
      removalByCard: new Map(),
    });
  }

  /** Undecided groups follow the annotations, so that fast keyboard review does not reach them unexpectedly. */
  getPriority() {
    return this.cards.some((card) => !card.resolution) ? this.findings[0].confidence / 1e5 : 0;
  }

  getImages() {
    return this.reference ? [this.reference, ...super.getImages()] : super.getImages();
  }

  /**
   * The frames of a sequence are different images, and the last copy of an image must stay, so neither is checked by
   * default.
   */
  isCheckedForRemoval(card) {
    if (this.removalByCard.has(card)) return this.removalByCard.get(card);
    if (getStatus(card) !== "undecided") return isImageRemoved(card.image);
    return this.kind !== data.sequenceKind && !(this.reference && isImageRemoved(this.reference));
  }

  /** Return the changes that Accept records: one for each image that is undecided, or whose checkbox was changed. */
  getDraftChanges() {
    const cards = this.cards.filter((card) => getStatus(card) === "undecided" || this.removalByCard.has(card));
    return cards.map((card) => [card, { exists: !this.isCheckedForRemoval(card) }]);
  }

  accept() {
    const changes = this.getDraftChanges();
    if (
      !this.removalByCard.size &&
      !countRemovals(changes) &&
      !["pending", "done", "closed"].includes(this.getStatus())
    ) {
      return showToast("No image is checked. Check those to remove, or press R to keep all.");
    }
    this.submit(changes);
  }

  /** An image that was removed under another issue stays removed, unless the whole group is being decided again. */
  reject() {
    const undecided = this.cards.filter((card) => getStatus(card) === "undecided");
    this.submit((undecided.length ? undecided : this.cards).map((card) => [card, { exists: true }]));
  }

  remove() {
    this.submit(this.cards.map((card) => [card, { exists: false }]));
  }

  submit(changes) {
    const count = countRemovals(changes);
    if (
      count > MAX_UNCONFIRMED_REMOVALS &&
      !confirm(`Remove ${formatCount(count, "image")} (${this.kind}) from dataset/?`)
    )
      return;
    this.removalByCard.clear();
    submitChanges(this, changes);
  }

  /** A bulk action decides images only if the list is filtered by their kind. */
  planBulkAction(isAccept) {
    if (filters.kind !== this.kind) return { changes: [], findings: [] };
    const drafted = this.getDraftChanges().filter(([card]) => getStatus(card) === "undecided");
    const acceptedChanges = countRemovals(drafted) || this.removalByCard.size ? drafted : [];
    return { changes: isAccept ? acceptedChanges : drafted.map(([card]) => [card, { exists: true }]), findings: [] };
  }

  createBody() {
    const figures = this.cards
      .slice(0, this.isExpanded ? undefined : COLLAPSED_IMAGE_COUNT)
      .map((card) => this.createMemberFigure(card));
    if (figures.length < this.cards.length) {
      figures.push(createButton("", () => this.expand(), `Show all ${formatNumber(this.cards.length)}`));
    }
    if (this.reference)
      figures.unshift(
        createImageFigure(this.reference, createElement("b", "", isImageRemoved(this.reference) ? "removed" : "stays")),
      );
    const cells = createFindingCells(
      this.kind,
      this.reference ? formatCount(this.cards.length + 1, "image") : "",
      this.findings[0].confidence,
    );
    const checkedCount = this.cards.filter((card) => this.isCheckedForRemoval(card)).length;
    const buttons = [
      createButton("accept", () => this.accept(), `Remove ${formatNumber(checkedCount)} checked`),
      createButton("reject", () => this.reject(), "Keep all"),
    ];
    return [
      createElement("div", "members", ...figures),
      setKindColor(createElement("div", "proposal", ...cells), this.kind),
      ...this.cards.flatMap(createDecisionLines).slice(0, 4),
      createElement("div", "row actions", ...buttons),
    ];
  }

  expand() {
    this.isExpanded = true;
    renderImages([this.image]);
  }

  createMemberFigure(card) {
    const checkbox = createCheckbox(this.isCheckedForRemoval(card), isClosed(card), () => {
      this.removalByCard.set(card, !this.isCheckedForRemoval(card));
      renderImages([card.image]);
    });
    const figure = createImageFigure(card.image, createElement("label", "", checkbox, "remove"));
    for (const reviewer of getStatus(card) === "conflict" ? getReviewerAnswers(card) : []) {
      figure.append(
        createAgreeButton(
          this,
          card,
          reviewer,
          `${reviewer.who}: ${reviewer.answer.exists === false ? "remove" : "keep"}`,
        ),
      );
    }
    return figure;
  }
}

function countRemovals(changes) {
  return changes.filter(([card, { exists }]) => card.row === IMAGE_ROW && !exists).length;
}

/** Show a whole image with its given annotations, so that conflicting copies can be compared. */
function createImageFigure(image, control) {
  const pixelSize = Math.max(...image.size) / GROUP_FIGURE_SIZE;
  const overlays = isDetection
    ? image.boxes.flatMap((box, row) => createLabeledBox(box, classes[image.labels[row]], "subject", 0.8 * pixelSize))
    : [];
  const details = [image.split, isDetection ? "" : classes[image.labels[0]]].filter(Boolean).join(" · ");
  const frame = createFrame(image, getFullView(image), overlays, () => openEditor(getImageCard(image)));
  return createElement(
    "figure",
    "",
    frame,
    createElement("figcaption", "", control, createElement("span", "muted", ` ${details}`)),
    createImageName(image),
  );
}

function createImageGroups() {
  const groups = new Map();
  for (const card of [...cardsByKey.values()].filter(({ issueIndices }) => issueIndices)) {
    // An image that a reviewer removed may have no issue.
    for (const index of card.issueIndices.length ? card.issueIndices : [-1]) {
      const [kind, referenceIndex, confidence] = data.imageIssues[index] ?? ["image", -1, 1];
      const key = `${kind}:${referenceIndex}:${referenceIndex < 0 ? card.key : ""}`;
      if (!groups.has(key)) groups.set(key, new ImageGroupEntry(key, kind, data.images[referenceIndex], card.image));
      groups.get(key).cards.push(card);
      groups.get(key).findings.push({
        card,
        kind,
        field: "exists",
        confidence,
        isNew: index >= 0 && newIndices.has(findings.length + index),
      });
    }
  }
  return [...groups.values()];
}
