"""Run both networks on a batch's annotations, synthetic errors and candidates, which are all treated alike.

Shapes: N boxes; D feature channels; G box hypotheses; F features; E features of an edge.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ....features.pyramid import Pyramid
from ....features.windows import pool_box_features
from ...box_ops import (
    build_outward_signs,
    clip_boxes,
    compute_border_distances,
    compute_box_sizes,
    compute_edge_scales,
    compute_paired_iou,
    match_boxes,
    suppress_duplicates,
)
from ...structures import Boxes, concatenate_rows, select_rows
from .candidates import Candidates, find_candidates
from .config import OverlapConfig
from .proposal_stage import ProposalOutput, ProposalStage
from .refinement_stage import RefinementOutput, RefinementStage
from .synthetic_errors import synthesize_loose_boxes, synthesize_spurious_boxes
from .training import FoldModels

ANNOTATION, LOOSE, SPURIOUS, CANDIDATE = ROLES = range(4)


class BoxFeatures(NamedTuple):
    """The features of N boxes that do not depend on the other boxes.

    Attributes:
        image: ``(N,)``.
        boxes: ``(N, 4)`` as given.
        labels: ``(N,)`` as given.
        role: ``(N,)`` one of ``ROLES``.
        source: ``(N,)`` the row of the annotation that it is or was synthesized from, or else -1.
        proposal_boxes: ``(N, 4)`` the proposal stage's posterior mean.
        posterior_boxes: ``(N, 4)`` the refinement stage's posterior mean.
        refined_boxes: ``(N, 4)`` its last iteration's box.
        box_hypotheses: ``(N, G, 4)`` the given box and all estimates of the true one.
        quality: ``(N,)`` ranks the boxes that compete for one object. For a candidate it is the mass.
        improvement_probability: ``(N,)`` as in :class:`ProposalOutput`.
        inexact_probability: ``(N,)`` likewise.
        log_evidence: ``(N,)`` likewise.
        objectness: ``(N,)`` the probability that the refined box has an object.
        agreement: ``(N,)`` as in :class:`Candidates`.
        features: ``(N, F)`` the inputs of the PU classifiers.
        edge_features: ``(N, 4, E)`` the inputs of the box fusion.
        embeddings: ``(N, 2 D)`` pooled over the box.
        seed_embeddings: ``(N, D)`` as in :class:`ProposalOutput`.
    """

    image: Tensor
    boxes: Tensor
    labels: Tensor
    role: Tensor
    source: Tensor
    proposal_boxes: Tensor
    posterior_boxes: Tensor
    refined_boxes: Tensor
    box_hypotheses: Tensor
    quality: Tensor
    improvement_probability: Tensor
    inexact_probability: Tensor
    log_evidence: Tensor
    objectness: Tensor
    agreement: Tensor
    features: Tensor
    edge_features: Tensor
    embeddings: Tensor
    seed_embeddings: Tensor


class DatasetFeatures(NamedTuple):
    """The features of many images, by role."""

    annotations: BoxFeatures
    loose: BoxFeatures
    spurious: BoxFeatures
    candidates: BoxFeatures


class ImageBatch(NamedTuple):
    """The ascending ``indices`` of loaded images, the fold and the synthesis rate of each, and their annotations."""

    indices: Sequence[int]
    folds: Tensor
    synthesis_rates: Tensor
    annotations: Boxes


@torch.no_grad()
def extract_batch_features(models: FoldModels, pyramid: Pyramid, batch: ImageBatch) -> BoxFeatures | None:
    """Return the features of the annotations, synthetic errors and candidates, or ``None`` if there are none.

    ``source`` is a row among the annotations of the same image.
    """
    config = models.config
    proposal_stage = ProposalStage(models.proposal, pyramid, batch.indices, batch.folds, config)
    given = _clip_to_images(batch.annotations, pyramid)
    rates = batch.synthesis_rates[proposal_stage.find_batch_rows(given.image)]
    source_rows = rates.nonzero()[:, 0]
    sources = select_rows(given, source_rows)
    # The posterior mean, which the classifiers also take for the true box.
    sources = _clip_to_images(sources._replace(boxes=proposal_stage.score_boxes(sources).boxes), pyramid)
    synthesis_inputs = sources, pyramid.image_sizes[sources.image], rates[source_rows]
    loose, loose_rows = synthesize_loose_boxes(*synthesis_inputs, config.synthesis)
    spurious, spurious_rows = synthesize_spurious_boxes(*synthesis_inputs, models.class_fractions)
    found = find_candidates(proposal_stage, given, models.references)
    candidates = _clip_to_images(Boxes(found.image, found.boxes, found.labels), pyramid)

    tables = given, loose, spurious, candidates
    role = torch.cat([torch.full_like(table.image, role) for role, table in zip(ROLES, tables, strict=True)])
    if not len(role):
        return None
    given_rows = torch.arange(len(given.image), device=role.device) - torch.searchsorted(given.image, given.image)
    synthetic_rows = given_rows[source_rows[torch.cat([loose_rows, spurious_rows])]]
    source = torch.cat([given_rows, synthetic_rows, torch.full_like(found.labels, -1)])
    refinement_stage = RefinementStage(models.refinement, models.proposal, pyramid, config)
    features = _run_stages(proposal_stage, refinement_stage, concatenate_rows(tables), role, source)
    first_candidate = len(role) - len(found.image)
    merged = _merge_candidates(select_rows(features, slice(first_candidate, None)), found, config.overlap)
    return concatenate_rows([select_rows(features, slice(first_candidate)), merged])


def _clip_to_images(table: Boxes, pyramid: Pyramid) -> Boxes:
    return table._replace(boxes=clip_boxes(table.boxes, pyramid.image_sizes[table.image]))


def _run_stages(
    proposal_stage: ProposalStage, refinement_stage: RefinementStage, given: Boxes, role: Tensor, source: Tensor
) -> BoxFeatures:
    image_sizes = refinement_stage.pyramid.image_sizes[given.image]
    is_candidate = role[:, None] == CANDIDATE
    folds = proposal_stage.folds[proposal_stage.find_batch_rows(given.image)]
    proposal = proposal_stage.score_boxes(given)
    proposal_boxes = clip_boxes(torch.where(is_candidate, proposal.boxes_if_loose, proposal.boxes), image_sizes)
    refinement = refinement_stage.refine_boxes(given, proposal_boxes, folds)
    hypotheses = [
        given.boxes,
        proposal_boxes,
        clip_boxes(proposal.boxes_if_loose, image_sizes),
        refinement.posterior_boxes,
        refinement.first_step_boxes,
    ]
    pooled_boxes = torch.where(is_candidate, refinement.boxes, proposal_boxes)
    return BoxFeatures(
        *given,
        role=role,
        source=source,
        proposal_boxes=proposal_boxes,
        posterior_boxes=refinement.posterior_boxes,
        refined_boxes=refinement.boxes,
        box_hypotheses=torch.stack([*hypotheses, refinement.boxes], 1),
        quality=refinement.edge_log_likelihood.sum(1) + refinement.first_objectness,
        improvement_probability=proposal.improvement_probability,
        inexact_probability=proposal.inexact_probability,
        log_evidence=proposal.log_evidence,
        objectness=refinement.last_objectness.sigmoid(),
        agreement=torch.zeros_like(proposal.log_evidence),
        features=_build_box_features(given.boxes, image_sizes, proposal, refinement),
        edge_features=_build_edge_features(torch.stack(hypotheses, 1), refinement),
        embeddings=pool_box_features(refinement_stage.pyramid, given.image, pooled_boxes),
        seed_embeddings=proposal.seed_embeddings,
    )


def _build_box_features(
    boxes: Tensor, image_sizes: Tensor, proposal: ProposalOutput, refinement: RefinementOutput
) -> Tensor:
    refined = refinement.boxes
    scales = compute_edge_scales(refined)
    shifts = ((boxes - refined) / scales).abs()
    z_scores = shifts / refinement.edge_std
    proposal_scores = [
        compute_paired_iou(boxes, proposal.boxes_if_loose),
        proposal.inexact_probability.logit(1e-3),
        proposal.is_visible,
        proposal.log_evidence,
        proposal.log_intensity,
        proposal.edge_log_likelihood,
    ]
    geometry = [
        (compute_box_sizes(boxes) / image_sizes).log(),
        (compute_border_distances(refined, image_sizes) / scales).amin(1).clamp(max=0.1),
    ]
    disagreement = [
        compute_paired_iou(boxes, refined),
        compute_paired_iou(boxes, refinement.first_step_boxes),
        compute_paired_iou(refined, proposal.boxes_if_loose),
        shifts.amax(1).sqrt(),
        (scales / compute_edge_scales(boxes)).log().sum(1),
    ]
    residuals = [
        z_scores.amax(1).log1p(),
        z_scores.square().mean(1).log1p(),
        refinement.edge_log_likelihood.sum(1),
        refinement.edge_log_likelihood.amin(1),
    ]
    uncertainty = [
        refinement.edge_std.log().mean(1),
        refinement.edge_std.log().amax(1),
        (1.01 - compute_paired_iou(refined, refinement.first_step_boxes)).log(),
        refinement.first_objectness,
        refinement.last_objectness,
    ]
    return torch.column_stack([*proposal_scores, *geometry, *disagreement, *residuals, *uncertainty])


def _build_edge_features(hypotheses: Tensor, refinement: RefinementOutput) -> Tensor:
    refined = refinement.boxes[:, None]
    offsets = ((hypotheses - refined) * build_outward_signs(refined.device) / compute_edge_scales(refined)).mT
    confidence = torch.stack([refinement.edge_std.log(), refinement.edge_log_likelihood], -1)
    return torch.cat([offsets.abs().sqrt(), offsets, confidence], -1)


def _merge_candidates(features: BoxFeatures, found: Candidates, config: OverlapConfig) -> BoxFeatures:
    """Keep one of the candidates that were refined to the same object, and give it their summed mass."""
    if not len(found.mass):
        return features
    features = features._replace(boxes=features.refined_boxes, agreement=found.agreement)
    kept = select_rows(features, suppress_duplicates(features.boxes, found.mass, found.image, config.same_object_iou))
    _, clusters = match_boxes(features, kept)
    return kept._replace(quality=torch.zeros_like(kept.quality).index_add(0, clusters, found.mass))
