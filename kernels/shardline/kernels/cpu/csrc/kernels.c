// The whole library as one translation unit, which is built once for each instruction set. A file
// may use what the files above it define.
#include "host.c"
#include "team.c"
#include "panel.c"

#include "weights/formats.c"
#include "weights/matrix.c"

#include "ops/rows.c"
#include "ops/linear.c"
#include "ops/experts.c"
#include "errands.c"
#include "ops/cache.c"
#include "ops/attention.c"
#include "ops/deltanet.c"
#include "ops/mamba.c"
#include "ops/trail.c"
#include "ops/moves.c"
#include "ops/sampler.c"

#include "stack/rows.c"
#include "stack/weights.c"
#include "stack/product.c"
#include "stack/attention.c"
