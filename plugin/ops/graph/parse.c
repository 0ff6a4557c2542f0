/* From a program's text to statements, each of which is lowered as soon as it is read. */
#include "plugin/ops/graph/statement.h"

#include <locale.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_TEXT = 4 << 20, MAX_VALUES = 1 << 16, MAX_LISTED = MAX_ARGS, BYTES_PER_BUCKET = 16 };

struct name {
    struct span span;
    struct node *value;
    struct name *same_bucket;
};

struct names {
    struct name **buckets;
    int bucket_count, count;
    locale_t locale; /* the host's may write a decimal comma */
};

struct reader {
    const char *at, *end;
};

static bool is_digit(char c) {
    return c >= '0' && c <= '9';
}

static bool in_token(char c) {
    return is_digit(c) || ((c | 32) >= 'a' && (c | 32) <= 'z') || c == '_' || c == '.' || c == '-' || c == '+';
}

static bool is_number(struct span token) {
    const char c = token.text[0];
    return is_digit(c) || c == '-' || c == '+' || c == '.' || spells(token, "inf") || spells(token, "nan");
}

/* The next character that counts; at the end, a newline. */
static char peek(struct reader *r) {
    while (r->at < r->end && (*r->at == ' ' || *r->at == '\t' || *r->at == '\r')) r->at++;
    if (r->at < r->end && *r->at == '#')
        while (r->at < r->end && *r->at != '\n') r->at++;
    return r->at < r->end ? *r->at : '\n';
}

static bool accept(struct reader *r, char c) {
    if (peek(r) != c || r->at == r->end) return false;
    r->at++;
    return true;
}

static bool missing(struct graph *g, struct reader *r, const char *due) {
    const unsigned char found = peek(r);
    if (found == '\n') graph_fail(g, TENON_INVALID, "the line ends where %s must come", due);
    else if (found < ' ' || found > '~')
        graph_fail(g, TENON_INVALID, "found the byte %d where %s must come", found, due);
    else graph_fail(g, TENON_INVALID, "found '%c' where %s must come", found, due);
    return false;
}

static bool read_token(struct graph *g, struct reader *r, const char *due, struct span *token) {
    const bool found = in_token(peek(r));
    *token = (struct span){r->at, 0};
    if (!found) return missing(g, r, due);
    while (r->at < r->end && in_token(*r->at)) r->at++;
    token->length = (int)(r->at - token->text);
    return true;
}

static double read_number(struct statement *s, struct span token) {
    enum { EXACT_DIGITS = 15 };
    double value = 0;
    int digits = 0;
    for (; digits < min64(token.length, EXACT_DIGITS) && is_digit(token.text[digits]); digits++)
        value = 10 * value + (token.text[digits] - '0');
    if (digits == token.length) return value;
    char text[64], *end = text;
    if (token.length < (int)sizeof text) {
        *(char *)mempcpy(text, token.text, token.length) = '\0';
        value = strtod_l(text, &end, s->names->locale);
    }
    if (end - text != token.length) graph_fail(s->g, TENON_INVALID, "'%.*s' is not a number", SPAN(token));
    return value;
}

/* The link that holds this name, or the empty one where it belongs. */
static struct name **find_name(const struct names *names, struct span span) {
    struct name **link = &names->buckets[hash_bytes(span.text, span.length, 0) % names->bucket_count];
    while (*link && ((*link)->span.length != span.length || memcmp((*link)->span.text, span.text, span.length) != 0))
        link = &(*link)->same_bucket;
    return link;
}

static struct node *value_named(struct statement *s, struct span span) {
    const struct name *name = *find_name(s->names, span);
    if (!name) return REFUSE(s->g, "'%.*s' is not defined; a name must be defined before its use", SPAN(span));
    if (name->value->kind == NODE_KNOWN && !name->value->constant) s->g->varying = true;
    return name->value;
}

static void define(struct statement *s, struct span span, struct node *value) {
    if (spells(span, "_")) return;
    struct name **link = find_name(s->names, span);
    if (is_number(span) || memchr(span.text, '-', span.length) || memchr(span.text, '+', span.length))
        graph_fail(s->g, TENON_INVALID, "'%.*s' is not a name, which is letters, digits, _ and .", SPAN(span));
    else if (*link) graph_fail(s->g, TENON_INVALID, "'%.*s' is defined twice; a name is defined once", SPAN(span));
    else if (++s->names->count > MAX_VALUES)
        graph_fail(s->g, TENON_UNSUPPORTED, "the program has over %d values, which is the limit", MAX_VALUES);
    else if ((*link = NEW(s->g, struct name, 1))) **link = (struct name){span, value, NULL};
}

int read_items(struct statement *s, const struct attribute *attribute, double items[MAX_KNOWN]) {
    struct reader r = {attribute->value.text, attribute->value.text + attribute->value.length};
    int count = 0;
    if (peek(&r) == '\n') return 0;
    do {
        struct span token;
        if (!read_token(s->g, &r, "an item", &token)) return 0;
        const bool literal = is_number(token);
        const double number = literal ? read_number(s, token) : 0;
        const struct node *named = literal ? NULL : value_named(s, token);
        if (named && named->kind != NODE_KNOWN)
            graph_fail(s->g, TENON_UNSUPPORTED, "%.*s holds '%.*s', which is not a known value", SPAN(attribute->key),
                       SPAN(token));
        if (!graph_ok(s->g)) return 0;
        const int64_t length = named ? node_elements(named) : 1;
        if (count + length > MAX_KNOWN) {
            graph_fail(s->g, TENON_UNSUPPORTED, "%.*s has over %d items, which is the limit", SPAN(attribute->key),
                       MAX_KNOWN);
            return 0;
        }
        memcpy(items + count, named ? named->values : &number, length * sizeof(double));
        count += (int)length;
    } while (accept(&r, ','));
    return peek(&r) == '\n' || missing(s->g, &r, "',' or ']'") ? count : 0;
}

static bool read_attribute(struct statement *s, struct reader *r, struct span key) {
    for (const struct attribute *other = s->attributes; other < s->attributes + s->attribute_count; other++)
        if (other->key.length == key.length && memcmp(other->key.text, key.text, key.length) == 0)
            return REFUSE(s->g, "%.*s is given twice; it may be given once", SPAN(key));
    if (s->attribute_count == MAX_STATEMENT_ATTRS)
        return DECLINE(s->g, "has over %d attributes, which no node takes", MAX_STATEMENT_ATTRS);
    struct attribute *attribute = &s->attributes[s->attribute_count++];
    *attribute = (struct attribute){.key = key, .is_list = accept(r, '[')};
    if (!attribute->is_list) return read_token(s->g, r, "a value", &attribute->value);
    attribute->value.text = r->at;
    while (in_token(peek(r)) || peek(r) == ',') r->at++;
    attribute->value.length = (int)(r->at - attribute->value.text);
    return accept(r, ']') || missing(s->g, r, "']'");
}

static bool read_arguments(struct statement *s, struct reader *r) {
    s->operand_count = s->attribute_count = 0;
    if (!accept(r, '(')) return missing(s->g, r, "'('");
    if (accept(r, ')')) return true;
    do {
        struct span token;
        if (!read_token(s->g, r, "an operand or an attribute", &token)) return false;
        if (accept(r, '=')) read_attribute(s, r, token);
        else if (s->operand_count == MAX_LISTED) return DECLINE(s->g, "has over %d operands, the limit", MAX_LISTED);
        else if (spells(token, "_")) s->operands[s->operand_count++] = NULL;
        else if (is_number(token)) s->operands[s->operand_count++] = node_number(s->g, read_number(s, token));
        else s->operands[s->operand_count++] = value_named(s, token);
    } while (graph_ok(s->g) && accept(r, ','));
    return graph_ok(s->g) && (accept(r, ')') || missing(s->g, r, "',' or ')'"));
}

static bool all_attributes_read(struct statement *s) {
    for (int i = 0; i < s->attribute_count; i++)
        if (!s->attributes[i].read) return DECLINE(s->g, "has no attribute '%.*s'", SPAN(s->attributes[i].key));
    return graph_ok(s->g);
}

static bool read_outputs(struct statement *s, struct reader *r) {
    struct graph *g = s->g;
    if (!read_arguments(s, r) || !all_attributes_read(s) || !operand(s, 0)) return false;
    for (int i = 0; i < s->operand_count; i++)
        if (!operand(s, i)) return false;
    g->outputs = s->operands;
    g->output_count = s->operand_count;
    return true;
}

static bool read_statement(struct statement *s, struct reader *r) {
    struct graph *g = s->g;
    struct reader results = *r;
    struct span token;
    if (g->outputs) return REFUSE(g, "a statement follows output(...), which must be the last");
    for (s->result_count = 0; s->result_count == 0 || accept(r, ','); s->result_count++)
        if (!read_token(g, r, "a name", s->result_count ? &token : &g->place.result)) return false;
    if (s->result_count == 1 && spells(g->place.result, "output") && peek(r) == '(') {
        g->place = (struct place){g->place.line, .name = g->place.result};
        return read_outputs(s, r);
    }
    if (!accept(r, '=')) return missing(g, r, "'='");
    if (!read_token(g, r, "a node", &g->place.name)) return false;
    const struct syntax *syntax = find_syntax(g->place.name);
    if (!syntax) return DECLINE(g, "there is no such node");
    if (!read_arguments(s, r)) return false;
    if (s->operand_count > syntax->most_operands)
        return REFUSE(g, "has %d operands; it takes at most %d", s->operand_count, syntax->most_operands);
    if (s->result_count > min64(syntax->most_results, MAX_LISTED))
        return REFUSE(g, "has %d results; it gives at most %d", s->result_count,
                      (int)min64(syntax->most_results, MAX_LISTED));
    s->code = syntax->code;
    s->most_operands = syntax->most_operands;
    s->results[0] = syntax->lower(s);
    if (!graph_ok(g) || !all_attributes_read(s)) return false;
    for (int i = 0; i < s->result_count && read_token(g, &results, "a name", &token); i++) {
        define(s, token, s->results[i]);
        accept(&results, ',');
    }
    return graph_ok(g);
}

static void read_statements(struct statement *s, struct reader *r) {
    struct graph *g = s->g;
    for (int line = 1; r->at < r->end;) {
        g->place = (struct place){.line = line};
        g->varying = false;
        if (peek(r) != '\n' && peek(r) != ';' && !read_statement(s, r)) return;
        if (accept(r, '\n')) line++;
        else if (!accept(r, ';') && r->at < r->end && !missing(g, r, "';' or the end of the line")) return;
    }
    g->place = (struct place){0};
    if (!g->outputs) graph_fail(g, TENON_INVALID, "the program must end with output(...)");
}

bool graph_parse(struct graph *g, const char *text, size_t length) {
    if (length > MAX_TEXT) return DECLINE(g, "program has %zu bytes; the limit is %d", length, MAX_TEXT);
    /* An operand or a result takes at least two characters. */
    const int64_t listed = min64((int64_t)length / 2 + MAX_RESULTS, MAX_LISTED);
    struct names names = {.bucket_count = (int)length / BYTES_PER_BUCKET + 1};
    struct statement s = {g, &names, .operands = NEW(g, struct node *, listed), NEW(g, struct node *, listed)};
    names.buckets = NEW(g, struct name *, names.bucket_count);
    g->bucket_count = names.bucket_count;
    g->buckets = NEW(g, struct node *, g->bucket_count);
    char *own = NEW(g, char, length); /* nodes point into it, and may outlive the call */
    if (!own) return false;
    memcpy(own, text, length);
    names.locale = newlocale(LC_NUMERIC_MASK, "C", NULL);
    if (!names.locale) return call_fail(g->call, TENON_NO_MEMORY, "cannot allocate a locale");
    read_statements(&s, &(struct reader){own, own + length});
    freelocale(names.locale);
    return graph_ok(g);
}
