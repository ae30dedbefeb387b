"""Tunable values of the consensus."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ConsensusConfig:
    """The matching of objects, and the priors of the three reliability models.

    Attributes:
        iteration_count: Of each expectation maximization.
        prior_count: A rate of one labelling or class follows the pooled rate until about this many objects differ.
        match_iou: Boxes of different labellings may be one object from this mean IoU on.
        class_match_bonus: Added to the IoU of two boxes of one class when matches are ranked.
        agreement_iou: Two boxes of one object disagree below this IoU.
        unchanged_iou: A box of the first input stays as it is from this IoU with the consensus box on.
        vote_concentration: Of the Polya urn that models correlated votes. A wrong label is repeated by the next
            labelling with a probability of at least one in this many plus one.
        override_probability: The posterior from which the images override a class that no labelling disputes.
        tie_margin: The relative weight added to the first input's class, which breaks exact ties.
        spurious_rate: The prior number of a labelling's spurious boxes for each real object.
        spurious_coincidence: The probability that two spurious boxes near one object match each other.
        pair_shrinkage: The weight of the pooled box precision, for a labelling whose boxes have only one match each.
        min_edge_deviation: Of an accurate box's edge, as a fraction of the box's side.
        min_outlier_deviation: The same for a loose box.
        max_appearance_logit: Limits the evidence of the image, since its negative examples are synthetic.
        min_appearance_count: The number of undisputed objects from which their appearance is learned.
        min_dispute_confidence: The least confidence of a finding on a disputed object, so that each has a card.
    """

    iteration_count: int = 30
    prior_count: float = 20.0
    match_iou: float = 0.3
    class_match_bonus: float = 0.1
    agreement_iou: float = 0.7
    unchanged_iou: float = 0.85
    vote_concentration: float = 6.0
    override_probability: float = 0.8
    tie_margin: float = 0.01
    spurious_rate: float = 0.03
    spurious_coincidence: float = 0.5
    pair_shrinkage: float = 0.1
    min_edge_deviation: float = 0.005
    min_outlier_deviation: float = 0.15
    max_appearance_logit: float = 4.0
    min_appearance_count: int = 30
    min_dispute_confidence: float = 0.015


CONSENSUS_CONFIG = ConsensusConfig()
