/* The latest answers of query, by all that they depend on. For a tiny call, asking costs a third of running.
 * A slot is its value and that value XOR its key, so a torn one matches no key, and nobody needs a lock. */
#include "registry/lib/internal.h"

#include <string.h>

/* A call that is malformed is not remembered. */
struct question {
    bool sound;
    size_t count;
    uint64_t words[512];
};

enum { LONG_BYTES = 256 };

static void add_digest(struct question *question, struct digest digest);

static void add_word(struct question *question, uint64_t word) {
    if (question->count == sizeof question->words / sizeof word) {
        question->count = 0;
        add_digest(question, digest_of(question->words, sizeof question->words));
    }
    question->words[question->count++] = word;
}

static void add_digest(struct question *question, struct digest digest) {
    add_word(question, digest.low);
    add_word(question, digest.high);
}

static void add_bytes(struct question *question, const char *data, size_t bytes) {
    add_word(question, bytes);
    if (bytes && !data) {
        question->sound = false;
    } else if (bytes >= LONG_BYTES) {
        add_digest(question, digest_of(data, bytes));
    } else {
        uint64_t word;
        size_t at = 0;
        for (; at + sizeof word <= bytes; at += sizeof word) {
            memcpy(&word, data + at, sizeof word);
            add_word(question, word);
        }
        for (word = 0; at < bytes; at++) word = word << 8 | (unsigned char)data[at];
        add_word(question, word);
    }
}

static void add_args(struct question *question, const TenonArg *args, size_t count) {
    add_word(question, count);
    if (count && !args) question->sound = false;
    for (size_t i = 0; i < count && question->sound; i++) {
        const DLTensor *tensor = args[i].tensor;
        add_word(question, tensor ? 1 + (tensor->strides != NULL) + ((uint64_t)tensor->ndim << 32) : 0);
        if (!tensor) continue;
        if (tensor->ndim < 0 || tensor->ndim > TENON_MAX_RANK || (tensor->ndim && !tensor->shape))
            question->sound = false;
        const DLDataType type = tensor->dtype;
        add_word(question, (uint64_t)args[i].format << 32 | args[i].flags);
        add_word(question, args[i].channels);
        add_word(question, (uint64_t)tensor->device.device_type << 32 | (uint32_t)tensor->device.device_id);
        add_word(question, (uint64_t)type.code << 24 | (uint64_t)type.bits << 16 | type.lanes);
        for (int d = 0; d < tensor->ndim && question->sound; d++) {
            add_word(question, tensor->shape[d]);
            if (tensor->strides) add_word(question, tensor->strides[d]);
        }
    }
}

uint64_t answer_key(const TenonOperator *op, uint64_t plan_id, const TenonCall *call, const TenonContext *context) {
    struct question question;
    question.sound = call->size == TENON_CALL_SIZE && (call->attrs || call->attr_count == 0);
    question.count = 0;
    add_word(&question, (uintptr_t)op);
    add_word(&question, plan_id);
    add_word(&question, context->concurrency);
    add_args(&question, call->inputs, call->input_count);
    add_args(&question, call->outputs, call->output_count);
    for (size_t i = 0; i < call->attr_count && question.sound; i++) {
        const TenonAttr *attr = &call->attrs[i];
        if (!attr->name || attr->type < TENON_ATTR_INTS || attr->type > TENON_ATTR_STRING) return 0;
        add_word(&question, attr->type);
        add_bytes(&question, attr->name, strlen(attr->name));
        add_bytes(&question, attr->values,
                  attr->type == TENON_ATTR_STRING ? attr->count : attr->count * sizeof(int64_t));
    }
    return question.sound ? digest_of(question.words, question.count * sizeof(uint64_t)).low : 0;
}

bool answer_recall(struct answers *answers, uint64_t key, TenonNeeds *needs) {
    const uint64_t value = answers->slots[key % ANSWER_SLOTS].value;
    if (key == 0 || (answers->slots[key % ANSWER_SLOTS].check ^ value) != key) return false;
    *needs = (TenonNeeds){
        .size = TENON_NEEDS_SIZE, .workspace_bytes = value >> 1, .flags = value & 1 ? TENON_NEEDS_REUSE_WEIGHTS : 0};
    return true;
}

void answer_keep(struct answers *answers, uint64_t key, const TenonNeeds *needs) {
    if (key == 0 || needs->workspace_bytes > SIZE_MAX / 2) return;
    const uint64_t value = needs->workspace_bytes << 1 | ((needs->flags & TENON_NEEDS_REUSE_WEIGHTS) != 0);
    answers->slots[key % ANSWER_SLOTS].value = value;
    answers->slots[key % ANSWER_SLOTS].check = value ^ key;
}
