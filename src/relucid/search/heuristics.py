"""The tuning constants of the searches, each with its reason.

They decide how soon an answer comes, or when a search gives up. None can make a verdict wrong. A module reads one as
`heuristics.NAME` at the moment of use, so that a test can change it. This module imports nothing.
"""

# The choice of engine
FEW_INPUTS = 10  # up to this many free inputs, splitting inputs beats splitting phases
FEW_INPUTS_OF_LARGE_NETWORKS = 32  # there, one phase among thousands counts for even less
VERY_FEW_INPUTS = 4  # up to this many, it does so even on a tiny network
TINY_PRODUCTS = 6000  # in a network with no more, a few LPs may do what millions of boxes cannot
SOME_INPUTS = 64  # up to this many it sometimes does, so `bisect` gets a share of the time
FEW_VALUES = 20_000  # in a graph with more, one turn of `bisect` can take minutes, so the attack must not wait for it
FEW_NODES, QUICK_COLUMN = 16, 2**17  # nodes and multiplications; up to here, intervals cost a third of PROVER_DELAY
WIDE_INPUT = 4  # times as wide as all but a few others; halving it is worth a try, however many inputs there are
WIDE_NODE = 512  # with one so wide, and curves or products, batches halve a few inputs sooner than the kernel does
MANY_CASES = 256  # the attack walks the property in Python, so with more comparisons the bounds go first

# Shares of the time. The leading engine has weight 1, and a delay is in seconds of its time.
PROVER_DELAY = 0.01  # the attack's first samples settle most `sat` queries before any bound is needed
COLD_KERNEL_DELAY = 0.04  # loading Numba takes longer than an easy query does
SECOND_BISECT_WEIGHT = 0.5  # between FEW_INPUTS and SOME_INPUTS, either engine may be the one that finishes
SECOND_BISECT_DELAY = 0.5  # a query that `branch` settles sooner never loads Numba
SECOND_BRANCH_WEIGHT = 0.05  # with few inputs, `branch` seldom finishes first
SECOND_BRANCH_DELAY = 1.0  # most queries with few inputs have ended by then
WIDE_INPUTS_WEIGHT = 2  # a few halvings of those do more than a great many splits of phases
BATCHES_WEIGHT = 4  # where a few inputs are halved in batches, that is the likeliest proof
HEAD_START_OF_BATCHES = 1.0  # the other provers' first turns there take longer than most such proofs
TINY_BRANCH_DELAY = 0.3  # on a tiny network, either may finish first; this leaves `bisect` time to load its kernel
TINY_LP_WEIGHT = 1.0  # within `branch` there, LPs and batches are about as likely to finish first
TINY_LP_DELAY = 0.05  # a query that batches settle sooner never loads HiGHS
ATTACK_WEIGHT = 0.4  # `branch` sees few points, so the attack finds most witnesses
ATTACK_WEIGHT_BESIDE_BISECT = 0.1  # `bisect` tries points in every box itself
ATTACK_BOOST_ON_CODES = 2  # on a quantized input, close calls are found sooner than they are proved
ATTACK_DELAY_BESIDE_KERNEL = 0.02  # a kernel that is ready often finishes before the attack has begun
ATTACK_DELAY_ON_MANY_CASES = 1.0  # time for the bounds to rule out most of the cases
ATTACK_HALF_LIFE = 0.5  # most witnesses come early or not at all
ATTACK_HALF_LIFE_PER_PRODUCT = 2e-8  # on a large network, early means some dozens of steps
MOST_FADING = 6  # the attack keeps a sixth of its weight, for the witnesses that come late
ATTACK_TURNS_BEFORE_MILP = 300  # HiGHS runs on a thread of its own and cannot take turns, so the attack goes first
ATTACK_LEAST_TURNS = 400  # if the provers give up sooner; that is its first few rounds, whatever the network's size
SECONDS_ON_UNCOVERED_GRAPH = 5.0  # nothing can be proved there, but the provers find witnesses too
FIRST_STALL_REVIEW = 2.0  # seconds; progress over a shorter time says little
STALLED_SHARE = 0.7  # an engine has stalled if doubling its time leaves this much of what was open
STALLED_SLOWDOWN = 5  # it then gets so many times less time, but may yet recover
MOST_REGIONS_AT_ONCE = 8  # enough that a hard region hides no easy witness, and few enough to fit in memory
GRACE_SECONDS = 1.5  # to look for a better answer, once a poorer one is certain

# Attention and normalisations
TRANSFORMER_WEIGHT = 2.0  # behind a normalisation, its first pass is quicker than back-substitution, and tighter
TRANSFORMER_WEIGHT_BESIDE_BISECT = 0.2  # with few inputs, halving those shrinks every gap at once
TRANSFORMER_SECONDS = 1e-3, 5e-9  # that a pass takes for each node and each cell; the other provers wait for a few
MOST_TRANSFORMER_CELLS = 2**25  # of a node's generators; beyond this, one node takes longer than a second
QUICK_NORMALISED_ROW = 256  # elements; the ellipsoid of a longer row takes longer than back-substitution does
OPEN_ATTENTION = 0.5  # the width of a share's interval from which a head may attend to either of two tokens
OPTIMISM_OF_SPLITS = 1.5  # they may gain so many times what they seem to, since gaps compound
LEAST_SHARE_WITHOUT_BOUNDS = 2**-10  # if so small a part has no finite bounds, a whole proof would take millions

# Many boxes
MANY_BOXES = 16  # with fewer regions, each one's own search is soon done, and setting up batches gains nothing
BOX_BATCH_CELLS = 2**22  # of a batch of boxes in all the nodes together, which bounds its memory
POINT_BATCH_CELLS = 2**20  # of a batch of points at the widest node, which should stay in cache
PIECE_BATCH_CELLS = 2**18  # the same for their pieces, which have several arrays at each node and should stay in cache
WEIGHTS_PER_BATCH_CELL = 4  # weights that outgrow the cache are read again for each batch, so batches grow with them
MOST_BATCH_CELLS = 2**23  # up to this
BOX_BATCH_RANGE = 4, 1024  # boxes in a batch, whatever the network's size
MOST_BATCH_THREADS = 4  # they spend part of their time in Python, so more would only wait for each other
LEAST_ALIKE_BOXES = 8  # fewer share a batch with boxes that free other inputs, though more of the graph then varies
MOST_SYMBOLS = 16  # free inputs of a box that affine forms follow; each costs a pass, so more get intervals
MOST_INPUTS_TO_HALVE_IN_BATCHES = 4  # with more, the pieces multiply, and a box's own search does better
MOST_PIECES_OF_A_BOX = 256  # at one depth; by then they have cost as much as a box's own search
SPARE_PIECES_ON_CURVES = 2**15  # with curves or products, that search is slow, so a batch may always have so many
MOST_HALVINGS_IN_BATCHES = 64  # a piece that is still open has a margin within rounding of the level
WIDTH_WEIGHT_IN_BATCHES = 1.0  # of an input's width against its slope; the bounds' slack comes from the width
BOX_ATTACK_STARTS = 2  # in each open box: its centre, and a random point
BOX_ATTACK_STEPS = 16  # enough for the easy witnesses; a box's own attack finds the others
BOX_ATTACK_STRIDES = 0.5, 0.01  # the first step's share of the box, which reaches its faces, and the last one's
ATTACK_DELAY_AFTER_BATCH = 0.25  # the provers settle most such boxes sooner, and the easy witnesses are gone
BOXES_SAMPLED = 4  # of a batch, for the likely size of a runtime's rounding
BOXES_REPLAYED = 2  # of those that batches settle, the ones with the least room are put to onnxruntime

# Covers of many regions
LEAST_PARTS_OF_A_COVER = 12  # fewer are decided one by one sooner than the larger region around them is
COVER_SHARE = 0.25  # of the time that its parts would take; they are often so deep in covers that fail
MOST_COVER_SECONDS = 5.0  # one that takes longer is better divided
COVER_SAMPLES = 256  # in a round; the best tells which part to decide first
SHARES_REDRAWN = 1, 0.5, 0.3, 0.3, 0.2, 0.2, 0.1, 0.1  # of the best sample's values, in each round
COVER_BATCH_CELLS = 2**20  # inputs in a batch of parts, each of which has exact ends for all of them
COVER_BATCH_GROWTH = 4  # the first batch is small, since it has the parts that most likely hold a witness
MARGINS_THAT_RANK_PARTS = 8  # the nearest ones; each costs a pass through the network

# Integer and unbounded inputs
MOST_INTEGER_POINTS = 64  # a part with no more is decided point by point, which costs about as much as one search
FENCE_FACTORS = 1, 2**6, 2**16, 2**40, 2**90  # times the query's constants; in a wide fence, a near witness is a needle
SECONDS_IN_A_WIDER_FENCE = 3.0  # bounds there are so loose that its search may never end

# Branch and bound
MOST_QUEUED = 200_000  # past this many open parts the search goes depth first, so that the heaps stay quick

# The attack
ATTACK_BATCH_CELLS = 2**18  # of a batch at the widest node: enough for BLAS, and few enough for the cache
ATTACK_GPU_BATCH_CELLS = 2**27  # the same on a GPU, where a small batch takes as long as a large one
ATTACK_BATCH_RANGE = 12, 128  # starts in a round; fewer miss alternatives, and more crowd into the same valleys
ATTACK_MEMORY_SHARE = 0.25  # of `--memory` for a batch; the provers need the rest
ATTACK_TURN_SECONDS = 0.005  # a pass through a large network pauses this often, so that the others get their turns
LARGE_PRODUCTS = 2**22  # from so many at one point, a batch takes longer than the single start that often suffices
OPENING_STEPS = 8  # from the centre of a large network's region; what one start can find, it finds early
OPENING_STRIDE = 0.5  # of the box, so that the first step reaches its faces (FGSM)
FIRST_ROUND_PRODUCTS = 2**30  # in a pass of the first batch, or about 20 ms; each later batch has twice the starts
THREADED_CONVOLUTION_PRODUCTS = 2**26  # at one point; a smaller convolution ends before more threads have woken
MOST_CONVOLUTION_THREADS = 4  # each such convolution keeps threads of its own
SAMPLE_SPREADS = 1, 2, 4, 8  # widths, relative to the box, that samples are drawn from and clipped; many land on faces
BEST_STARTS_SHARE = 1 / 2  # of a batch; the best samples crowd into one valley, so the other starts are random
SEEDED_STARTS_SHARE = 1 / 3  # of a batch at most, for the points at which a proof is failing
NEAREST_ALTERNATIVE_EVERY = 4  # one start in so many goes after the nearest alternative, and the others after their own
ALTERNATIVE_FOCUS = (
    2.5  # the nearest of n alternatives is picked with this chance over n, and the others ever less often
)
HANDICAP = 4  # times the margins' range: enough to make a start's own alternative the nearest
SAMPLING_INPUTS = 16  # with fewer free inputs, plain sampling finds what gradients miss
MOST_SAMPLES = 4096  # in a round, so that sampling does not hold up the first descent
FIRST_STEPS = 24  # of the first descent, which finds the easy witnesses; each later round has twice as many
MOST_STEPS = 1536  # beyond this, fresh starts gain more than a longer descent
MOST_STEPS_ON_CODES = 96  # a witness there takes lucky roundings, so many tries beat a long one
STRIDE_RANGE = 0.08, 0.4  # a first step's share of the box; each start has its own, since no one stride suits all
LEAST_STRIDE = 0.002  # relative to the first step, so that the last steps still move
BALL_STRIDE = 4  # a stride in a ball is a share of so many radii, since the projection takes much of it back
CODE_REACH = 0.45  # beyond the first and the last code, so that every code has about a whole step to be in
LEAST_CODE_MOVE = 0.3  # in steps of the input's quantizer, so that the last moves can still change a code
FRANK_WOLFE_DECAY = 1.5  # the power of the step's number by which it shrinks; the usual 1 zigzags across kinks
MOMENTUM = 0.7  # it damps the zigzag across a kink
GRADIENT_WARMTH = 0.4  # at the first step, gradients look this far past a corner, so that dead units can wake
GOAL_WARMTH = 0.3  # at the first step, margins this near the worst share its weight, so that all fall together
GOAL_SCALE = 0.1, 0.3  # that nearness is in these shares of the worst margin's size and of the margins' deviation
SHORTFALL_GROWTH = 1.5  # after a point that did not replay, the next must beat the aim by so many times as much
EMPHASIS_SPREAD = 0.3  # each start favours other hidden codes, or all would end in the same roundings
FIRST_JUMP_WIDTH = 0.07  # in steps of the input's quantizer; only a code this near a jump gains from a small move
LATER_JUMP_WIDTH = 0.15  # the same for later quantizers, whose arguments move further
ANNEALING_START_SECONDS = 0.3  # loading its kernel costs about this, and the attack must earn it first
ANNEALING_TIME_SHARE = 3  # times its own time that each descent earns for annealing, which gets further
MOST_ANNEALING_DEPTH = 3  # roundings of sums that a move is followed through; behind those, its effect is mere noise
MOST_ANNEALING_LINKS = 2**24  # more take longer to list than many descents do
ANNEALING_TABLE_CELLS = 2**14  # for a layer's function: several for each code, even if a quantizer saturates widely
ANNEALING_STRIDE = 0.3  # of an input's interval, if the search is not on its codes; a quarter would often hit ties
ANNEALING_TEMPERATURE = 0.2  # at first, in mean effects of a move; a hotter start forgets what the descent has found
FIRST_ANNEALING_ROUNDS, MOST_ANNEALING_ROUNDS = 32, 512  # in a run; beyond that, fresh starts gain more
ANNEALING_GROWTH = 1.4  # from one run to the next, so each depth gets about three times as long as it last had
ANNEALING_MOVES = 2**15  # in a round, at most; after more, the gradient is out of date
LEAST_ANNEALING_WORK = 2**20  # links that a round may follow, or as many as a pass has products; it lasts milliseconds
PROJECTIONS_PER_STEP = 4  # onto the constraints among inputs; a step is short, so a few bring it back
PROJECTION_OVERSHOOT = 1.5  # averaged projections fall short, and converge for any factor below 2
SEEDS_KEPT = 64  # the latest points at which a proof is failing; older ones come from looser bounds
POLISH_START_SECONDS = 0.1  # loading the LP solver costs about this, and the attack must earn it first
POLISH_SECONDS_PER_WEIGHT = 1e-6  # and a first LP costs about this
POLISH_TIME_SHARE = 0.5  # of its own time that each descent earns for polishing
POLISH_MOST_PRODUCTS = 2**23  # a larger network's LP is too large even if most units are dead, so it needs no bounds
POLISH_MOST_ENTRIES = 400_000  # a larger LP takes longer than many rounds of descent
POLISH_MOST_REGIONS = 6  # neighbouring linear regions gain less and less
POLISH_LP_SECONDS = 0.5  # a polish cannot yield its turn, so it must be short
POLISH_OVERSHOOT = 1e-3  # of the last move: just enough to cross into the next linear region
RANGE_BATCH_CELLS = 2**20  # the attack on output ranges has the thread to itself, so its batches are larger
RANGE_LEAST_BATCH = 16  # however wide the network is, since each output needs a start of its own
RANGE_SAMPLES = 2048  # from which each output's starts are picked
RANGE_STARTS = 8  # for each output, if the batch has room, since one may end in a poor valley
RANGE_MOST_LPS = 64  # starts in a batch where each step takes an LP, so that values come in before the time is up

# `bounds`
OUTPUTS_ALONE_SHARE = (
    0.1  # of the time limit, for a cheap back-substitution that counts only if the domain is cut short
)
OUTPUTS_ALONE_MOST_SECONDS = 1.0  # since it delays every run that does finish

# `bisect`
SHORTEST_TURN = 0.001  # seconds in the kernel; early turns are short, so that the best box is picked often
LONGEST_TURN = 0.03  # later ones hide Python's overhead, and still let the search stop soon
TURN_SHARE = 1 / 8  # of the search's time so far: a turn between those limits delays the answer by little
SOLO_SECONDS = 0.004  # a query that ends sooner gains nothing from more threads
MOST_BOXES_SENT = 256  # to a worker at once, so that little is lost with it
MOST_INPUTS_TO_PRESPLIT = 16  # with more, halving does not soon make a box small enough for the kernel
LEAST_UNBOUNDED_SHARE = 2.0**-32  # of the region; a smaller box with no finite bounds holds a pole or an overflow
LEAST_INFLUENCE = 0.1  # of the mean, added to each input's, so that one which seems to do nothing is split in the end
MOST_FRESH_STARTS = 20  # one inside another; by then the error term has stopped shrinking

# `branch`
WITHIN_ROUNDING = 20  # a bound within so many of its own error terms of the level may never pass it
SMALL_LP_ENTRIES = 40_000  # up to here, an LP at every node costs little and bounds better than dual ascent
ASCENT_SHORTFALL = (
    2  # with so many times the gap of a pair's bounds in step, batches would need many splits to catch up
)
MOST_LP_ENTRIES_IN_STEP = 1_000_000  # up to here, such a pair goes to the LP; its dead units make it smaller
SUBPROBLEMS_PER_ROOT = 64  # in a batch, about so many take as long as the ascent at a root alone
MOST_LP_ENTRIES_FOR_TIES = 400_000  # a larger tree of LPs would not finish, even where the batches cannot
MOST_PRODUCTS_TO_MERGE = 2**20  # in a larger network, comparing units in rationals holds up the other searches
FEW_UNITS = 24  # with no more open units, batches never fill
MOST_MARGINS_TO_TUNE = 1024  # with more, tuning each one's slopes takes longer than branching on the open ones
MARGINS_PER_TURN = 64  # whose slopes are tuned in one batch
MOST_BEST_FIRST_BYTES = 2**26  # best first copies all open subproblems in every step
POINTS_OFFERED = 8  # of the latest batches; older ones come from looser bounds
STRONG_BRANCHING_CAP = 0.2  # of the gap: a half that closes counts little more for closing by far
WORSE_HALF_WEIGHT = 4  # the worse half of a split decides how deep the tree gets
STALLED_GAIN = 1e-3  # of its parent's gap; a child whose bound gains less has stalled
STALLED_CHILDREN = 0.3  # of a batch; with more, the next ascent is longer, and otherwise shorter again
TIGHTENING_SPLITS = 0, 8, 32, 128, 512, 2048  # for each unit's bounds; each round costs four times the last
SPLITS_AROUND_POLES = 0, 8, 64  # the same, to keep an argument from a pole; after those, it likely does reach it
TAIL_SHARE = 0.02  # of the open units; last layers with so few are tightened before the others
LEAST_VARIABLES_FOR_CONES = 8192  # with fewer, Python's share of a step is too large for a cone to save much
ELEMENTS_IN_A_CONE = 32  # their two ends fill the vector registers, and more would widen the cone
NARROW_CONE_SHARE = 0.5  # of the variables; a wider cone does not pay for its own tables
FIRST_TRIAL_SECONDS = 0.5  # of a round of tightening, before the margins are tried on the layers that it has done
TRIAL_PAUSE = 10  # times what the last such trial took, so that trials take a tenth of the time
LIKELY_TIGHTENING = 0.15  # of an interval's width: the move by which the worth of each of its ends is judged
LEAST_PATIENCE = 0.1  # with a search that has settled nothing, relative to the cost of the next round of tightening
MOST_PATIENCE = 2.0  # with one that has settled nearly all, which may still be far from done
LITTLE_GAIN = 0.1  # of the gap at the root; after a round that gains less, the next is put off
RELUCTANCE = 3.0  # by this factor
SUBPROBLEMS_PER_TIGHTENED_UNIT = 1.5  # about the cost of its two bounds, which pass through only some of the layers
MOST_TIGHTENING_PROCESSES = 4  # a round goes layer by layer, so more processes do not speed it up
LONGEST_TIGHTENING = 20.0  # seconds in one call, so that a cluster is soon free of a query that has ended

# `branch` on a single layer of ReLUs
MOST_SHALLOW_WEIGHTS = 2**17  # with more, a node costs too much more than one in a batch
BATCHES_BESIDE_SHALLOW_WEIGHT = 0.1  # they need far more nodes, but each is cheaper where the inputs are many
SHALLOW_DELAY = 1.0  # at that weight, the batches have a tenth of a second before Numba is loaded
SHALLOW_TURN_WEIGHTS = 2**20  # times nodes, in a turn of a few milliseconds
SHALLOW_ROUNDS = 4  # of an ascent and a narrowing at each node; they feed each other, and cost less than more nodes
SHALLOW_LEAF_ROUNDS = 300  # with nothing left to split, they only have to converge, which costs less than an LP
SHALLOW_STEPS = 2  # in an ascent; it goes on from the last one
SHALLOW_PRICES = 4  # for each end of an interval; they come within a fifth of the best price
SHALLOW_FIRST_PRICE = 3.0  # times the ratio of a unit's weights to the plane's slopes
SHALLOW_INPUT_STEP = 0.3  # over the size of the margin's gradient
SHALLOW_UNIT_STEP = 5.0  # with the input's step, a little more than is sure to converge

# Linear programs and exact arithmetic
LP_TURN_SECONDS = 0.25  # resuming an LP has a cost, so its turns are long, and they double up to
LP_LONGEST_TURN = 2.0  # this, which still lets the other searches run
SHARES_OFF_A_TIE = 1, 0.1, 0.01, 0.001  # of the way from a leaf's best corner to its inside; the nearer, the better
EXACT_SECONDS = 0.1  # for a first try in rationals at a node that could be split instead
EXACT_TIME_SHARE = 0.1  # of a tree's time, for the tries after the first that settle nothing
EXACT_CUTS_PER_ROUND = 8  # at first, and later as many as it has; each row slows the rational simplex
LARGEST_ROUNDED_DENOMINATOR = 10_000  # of a multiplier; HiGHS has enough digits to tell two such ratios apart
EXACT_MOST_TANGENTS = 40  # to a ball; a margin that needs more is zero on its surface
REFINE_MOST_ROUNDS = 4  # of tightening by LP; later ones gain little
REFINE_PAYS = 0.15  # the share of the open phases that a round must close, for another to follow
REFINE_MOST_INPUTS = 32  # with more, a property hardly narrows any one input
REFINE_TRIAL_SECONDS = 0.5  # on one layer, before its LPs have to show a gain
REFINE_WORTHWHILE_SHRINK = 0.25  # the share of an interval that they must then cut off, on average

# Quantized inputs
CODE_BATCH_CELLS = 2**18  # running codes through this many values takes about as long as bounding their box once
MORE_CODES_IN_A_PROOF = 4  # times as many are run at a failed leaf, so that a box which the search ran is not halved
CODE_BATCH_RANGE = 16, 8192  # codes in a box that is run whole, whatever the network's size
NODES_BEFORE_CUTS = 4  # in a tree of LPs; splitting a saturation or two settles most, and costs less than a round
CUTS_PAY = 0.1  # the share of a node's gap that a round of cuts must close, for another to follow
TRIAL_SPLITS_PER_NODE = 2  # of the graph, since the LP's prices rank units well within a layer and poorly across layers
TRIAL_SPLITS_PAY = 0.005  # of the gap, in the geometric mean of a split's halves; trials that find no more are put off
AMPLE_TRIAL_GAIN = 0.3  # after a split that gains so much, trying the others costs more than it can save
LEAST_TRIAL_GAIN = 1e-4  # of the gap, so that a split with one useless half is still ranked by the other
MOST_CELLS_TRIED = 32  # of those with the least bounds, whose corners are tried as witnesses
INSIDE_A_STEP = 0.49, 0.49995  # from its middle: surely clear of the ties, and as near them as float32 allows

# `planet`, `star` and `milp`
SAT_TURN_SECONDS = 0.25  # each turn restarts CaDiCaL, so turns are long
MOST_PRODUCTS_TO_PROBE = 2**20  # in a larger network, two LPs for each input take too long
FEW_SWITCHES = 10  # inputs with a unit of their own; so few are soon split, and many networks have some by chance
LEAST_BOOLEAN_GAP = 0.25  # of an input's range, that probing must rule out for it to count as a Boolean
MOST_PROBES_IN_VAIN = 4  # in a row; a property that makes Booleans of inputs does so to most of them
SAT_TURN_CONFLICTS = 2000  # a few milliseconds of CaDiCaL on clauses alone
PROPAGATION_ROUNDS = 6  # of intervals through the rows; later ones seldom imply a phase
CACHED_ASSIGNMENTS = 512  # the cache is searched one by one, which must cost less than an LP
MOST_INPUTS_TO_CONTRACT = 16  # a star's bounding box can take two LPs for each input
MILP_TURN_SECONDS = 0.02  # between looks at what HiGHS has found

# Bisection with one domain
SLOPE_SAMPLES = 8  # points of a cell whose gradients pick the input to split; one alone may lie on a plateau
SLOPE_WARMTH = 0.1  # those gradients look a little past a corner, since the domain's slack is at the corners
LEAST_SLOPE_SHARE = 0.1  # of the mean slope, added to each, so that a wide input with no slope is split in the end

# Brackets
MOST_PROBES = 4  # sizes that are decided at once; more would each get too little time
PROBE_PATIENCE = 0.1  # seconds that every probe gets before more are opened
PROBE_SHARE = 1 / 8  # or this much of the time so far, so that ever fewer are opened on a hard problem
FIRST_PROOF_WEIGHT = 4  # a bracket with no proved end says little, however close its witnesses come
CLOSE_ENOUGH = 0.01  # a bracket's relative width that counts as closed, where rounding keeps it from narrowing
POINTS_ON_A_RAY = 64  # from the centre to a witness, among which a nearer one is sought in one batch
FIRST_WIDTH_REVIEW = 0.1  # seconds; an easy bracket closes before rounding's limit is worth working out
SLACKS_OF_ROOM = 4  # the error term of a box is larger than that of a point
SHARE_OF_A_STEP = 63 / 64  # a value that comes in whole steps is known once its bracket is narrower than one

# Confirming a witness over the reals, where intervals in float64 cannot tell
WITNESS_PRECISIONS = 100, 200, 400  # bits, tried in turn; intervals lose about four at each layer of a wide network
QUICK_RATIONAL_PRODUCTS = 2**15  # up to so many, Fractions are as quick as more bits, and they settle a tie too
MOST_RATIONAL_PRODUCTS = 2**23  # more take minutes in Fractions
MEASURE_WIDTH = 1e-5  # relative; a wider interval at a point would keep a bracket from closing

# Checking a proof against the runtime
ROUNDINGS_PER_ELEMENT = 4  # a likely error, in units of the last place of an element's terms; not a worst case
BEST_POINTS_KEPT = 4  # of the attack; each costs a call of onnxruntime after the proof
NEAR_MISSES_KEPT = 8  # as starts for the hunt, which keeps no more than this in a round
REVIEW_SECONDS_PER_PRODUCT = 1e-9  # about what a review takes; on a large network, the first waits for the attack
HOPELESS_REVIEW_PAUSE = 20  # times what the last review took, so that reviews take a twentieth of the time
HUNT_SECONDS = 0.5  # for a witness by the runtime's own rounding, while a proof waits to be announced
HUNT_ROUNDS = 40  # so that a small network, whose runs are quick, stops sooner
HUNT_BATCH = 32  # moves in a round, each of which is a call of onnxruntime
HUNT_SMALLEST_MOVE = 1e-7  # relative to the box: about the last place of a float32

# Agreement of two classifiers
HALVINGS_TO_A_BOUNDARY = 30  # of a line on which both change class; by then its points are neighbours in float32

# Deciding by way of a reduced network
REDUCED_HEAD_START = 2.0  # seconds, or a quarter of the time; after that the original's own search gets half
REDUCED_LEAST_ROOM = 1.05  # a margin of fewer times the networks' difference is too hard to prove in two steps

# Certificates
LEAST_LAYERS_FOR_EXACT_CENTRES = 8  # each widens the rounding in a zonotope about tenfold
CHECKER_CAUTION = 2.0  # the prover checks with this many times the error terms, so a proof checks on other machines too
LEAST_BISECTIONS = 4  # to try on a box whose leaf failed, before its open units are left to the LP
UNITS_PER_BISECTION = 3  # so many open units earn one more, since each makes the tree of LPs larger
LEAST_INPUTS_FOR_SLABS = (
    100  # with fewer, a box gains from being clipped, and a network is seldom wide or convolutional
)
MOST_LIMITS_TO_KEEP = 32  # on inputs, in a search that mends a leaf; its box has them all, but for their rounding
MOST_REFINEMENTS = 12  # of a leaf with curves that LPs cannot close; each gives them finer phases, and few are needed
MOST_INPUTS_TO_BISECT = 16  # a region with no notes and more inputs goes straight to the LP

# Models that a few whole values steer
CASE_BATCH_INPUTS = 2**21  # in the boxes of the cases that are searched together, which take about 100 bytes each

# Counting work. It is in nominal seconds, which are fitted to dense, convolutional and attention networks on one core.
WORK_PER_NODE = 6e-5  # in a pass over a graph, for NumPy's calls
WORK_PER_ELEMENT = 3e-9  # for each column of that pass
WORK_PER_PRODUCT = 2e-11  # likewise; matrix products are far cheaper than elementwise steps
WORK_PER_LP_ENTRY = 5e-7  # in a warm-started LP
PASSES_OF_INTERVALS, COLUMNS_OF_INTERVALS = 6, 25  # the ladder's first rung, with setting up, costs as much as these
COLUMNS_OF_ATTACK = 50  # a typical batch, since a larger network gets fewer starts
PASSES_OF_ASCENT = 25  # for a batch of subproblems, with the choice of their splits
FIRST_COUNTED_STEPS = 4  # of the attack; about what it takes before the first bounds are ready
COUNTED_ATTACK_PAUSE = 3  # the work so far grows by this factor before the attack's next round

# Unrolled loops
FIRST_LOOP_BATCH = 64  # boxes; with fewer, a pass takes as long, since NumPy's calls are all that it costs
LOOP_BATCH_CELLS = 2**18  # of a node's generators in a batch, which then stay in the cache
MOST_LOOP_CELLS = 2**23  # of those; a pass holds several such arrays
LOOP_TURN_SECONDS = 0.02
LOOP_WEIGHT_OF_WIDTH = 0.1  # in the choice of an input to halve, so that one with no seen influence gets its turn
LEAST_LOOP_WIDTH = 2.0**-30  # of each input's range: a box that is open at this size will stay so
LOOP_HEAD_START = 0.01  # seconds a node; the other engines take long turns here, and are needed only for zero margins
WEIGHT_BESIDE_LOOP = 0.1  # of those engines, from then on

# Maxima and minima
FIRST_SLACKS_OF_ROOM = 1.05  # a caller's tolerance is tried if it is at least this many times the error term at a point
SECONDS_PER_SLACK = 2.0  # after each, one more is allowed, up to SLACKS_OF_ROOM
FIRST_STRIDE_SHARE = 0.99  # of the tolerance, so that one proof closes the bracket however the size is rounded
FIRST_DESCENT = 0.5  # seconds, after which probes get a descent on the value beside them, and again at each doubling
DESCENT_SHARE = 1 / 8  # of the time so far
STRIDE_GROWTH = 8  # a better witness is found quickly, and a stride that is too long costs only an easy proof

# Slopes: `monotone` and `lipschitz`
SLOPES_BATCH = 64  # parts; a pass over so many costs hardly more than over one, and best first still has its effect
SLOPES_BATCH_CELLS = 2**17  # values in one batch, so that a turn stays short on a large network
SLOPES_LP_ENTRIES = 50_000  # a larger LP costs more than the empty parts that it finds
FRUITLESS_LPS = 4  # after each so many in a row, one more part goes without an LP
LONGEST_LP_PAUSE = 16  # parts for each LP; they then take less time than the bounds do
SLOPES_TIGHTENING = 2e10  # multiplications for a linear pass on each adjoint of one node; about a second
SLOPES_ATTACK_WEIGHT = 0.25  # the LP's solutions are good guesses too
LIPSCHITZ_ATTACK_DELAY = 0.02  # no witness ends that search, so a small network gets its bound first
OPEN_UNITS_WORTH_TUNING = 16  # beyond the first layer; fewer are split as quickly
SLOPES_ATTACK_ROUNDS = 24  # after so many, the best points have become alike, so it starts afresh
SLOPES_POPULATION = 256  # points in each of those rounds
PHASES_WORTH_AN_INPUT = 1.0  # times the square of the number of inputs; with more open phases, halving the box pays
HALVINGS_WITHOUT_GAIN = 3  # for each input; if they have closed no phase, further ones are not likely to
WIDTH_BESIDE_INFLUENCE = 0.25  # every input is split in the end, since products' doubts are not traced to inputs
NARROWEST_SHARE = 2.0**-30  # of an input's range; a part that is still open then holds a pole or a slope of zero
WHOLE_WITHIN = 1e-6  # an LP's solution that is so near to an integer is one
SLOPE_ZERO = 1e-9  # relative to its terms, a slope so small may be exactly zero
CORNERS_OF_A_CELL = 12  # the mean of so many lies inside it
PAIR_LENGTHS = 20  # each half of the last; a shorter pair shows nothing but float32's rounding
PAIR_PLACES = 2  # the best points of a batch, around which pairs are tried
PAIRS_JUDGED = 4  # at each of those; onnxruntime's rounding hides the slope of about every other short pair
REGIONS_TRIED_FOR_A_PAIR = 4  # the nearest ones; several may share a box
FAVOUR_FOR_LONG_PAIRS = 1e-6  # for each halving; it is above the rounding of the slope of a long pair
LIPSCHITZ_SHARE = 1e-3  # the default width of the bracket, which float32 pairs can nearly always attain

# Certificates of brackets
BRACKET_SEARCH_SHARE = 1 / 3  # of the time limit; proving the end once more takes about as long, and may fail
END_PROOF_SHARE = 2 / 3  # of the time that is left, so that there is some for an easier end
END_PROOF_ATTEMPTS = 3  # each with an end that is further out
END_ROOM_SHARE = 1 / 16  # of the tolerance; an end is moved out by this, since the checker's bounds are a little wider
