#include "registry/lib/digest.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

struct digest DIGEST_FUNCTION(const void *data, size_t bytes) {
    const XXH128_hash_t hash = XXH3_128bits(data, bytes);
    return (struct digest){hash.low64, hash.high64};
}
