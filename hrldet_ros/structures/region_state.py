"""The layout of the region policy's input and output, which the search and the networks share."""

STOP, GLIMPSE, DESCEND = range(3)
"""A region's actions: report its proposals as they are, refine them, or survey it at its level."""
SIZE_EDGES = (3.0, 6.0, 12.0)
"""Objects are counted in four bins by their side, in the pixels of the level that observes them."""
CONTEXT_SIZE = len(SIZE_EDGES) + 1
CANDIDATE_EVIDENCE_SIZE = 2 * CONTEXT_SIZE + 2
"""Sums of scores and of squared scores by size, and of the planner's zoom and glimpse gains."""
EVIDENCE_SIZE = CANDIDATE_EVIDENCE_SIZE + CONTEXT_SIZE
STATE_SIZE = 3 * EVIDENCE_SIZE + CANDIDATE_EVIDENCE_SIZE + 5
"""Evidence of the region, its neighborhood and its level; of the probes; and five scalars."""
