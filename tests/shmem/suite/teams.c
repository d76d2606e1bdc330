/* Teams and contexts. */
#include "suite.h"

/* Checks a team against the numbers in the world that it should have. */
static void check_team(shmem_team_t team, int start, int stride, int size) {
    static int value, members[64];
    const int rank = shmem_team_my_pe(team);
    CHECK(shmem_team_n_pes(team) == size && me == start + rank * stride);
    value = me;
    CHECK(shmem_team_sync(team) == 0 && shmem_fcollect(team, members, &value, 1) == 0);
    for (int i = 0; i < size; i++) {
        CHECK(members[i] == start + i * stride && shmem_team_translate_pe(team, i, SHMEM_TEAM_WORLD) == members[i]);
        CHECK(shmem_team_translate_pe(SHMEM_TEAM_WORLD, members[i], team) == i);
    }
    CHECK(shmem_team_translate_pe(team, size, SHMEM_TEAM_WORLD) == -1);
}

TEST(strided_splits_nest) {
    shmem_team_t even, backwards;
    const int size = (pes + 1) / 2;
    CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 2, size, NULL, 0, &even) == 0);
    CHECK(shmem_team_split_strided(even, size - 1, -1, size, NULL, 0, &backwards) == me % 2);
    if (me % 2) {
        CHECK(even == SHMEM_TEAM_INVALID && backwards == SHMEM_TEAM_INVALID);
        CHECK(shmem_team_my_pe(even) == -1 && shmem_team_n_pes(even) == -1);
        CHECK(shmem_team_translate_pe(SHMEM_TEAM_WORLD, 0, even) == -1);
    } else {
        check_team(even, 0, 2, size);
        check_team(backwards, 2 * (size - 1), -2, size);
        CHECK(shmem_team_translate_pe(SHMEM_TEAM_WORLD, 1, even) == -1);
    }
    shmem_team_destroy(even), shmem_team_destroy(backwards);
}

TEST(a_bad_split_fails_everywhere) {
    const int triplets[][3] = {{0, 1, pes + 1}, {pes, 1, 1}, {-1, 1, 1}, {0, 1, 0}, {0, 0, 2}, {0, -1, 2}, {0, 1 << 30, 5}};
    shmem_team_t team, other;
    for (int i = 0; i < 7; i++) {
        team = SHMEM_TEAM_WORLD;
        CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, triplets[i][0], triplets[i][1], triplets[i][2], NULL, 0, &team) != 0);
        CHECK(team == SHMEM_TEAM_INVALID);
    }
    CHECK(shmem_team_split_2d(SHMEM_TEAM_WORLD, 0, NULL, 0, &team, NULL, 0, &other) != 0);
}

TEST(a_grid_has_rows_and_columns_of_every_width) {
    for (int xrange = 1; xrange <= pes + 1; xrange++) {
        shmem_team_t row, column;
        shmem_team_config_t config = {.num_contexts = 3};
        const int width = xrange < pes ? xrange : pes, start = me / width * width;
        CHECK(shmem_team_split_2d(SHMEM_TEAM_WORLD, xrange, &config, SHMEM_TEAM_NUM_CONTEXTS, &row, &config, 0, &column) == 0);
        check_team(row, start, 1, pes - start < width ? pes - start : width);
        check_team(column, me % width, width, (pes - me % width + width - 1) / width);
        CHECK(shmem_team_get_config(column, SHMEM_TEAM_NUM_CONTEXTS, &config) == 0 && config.num_contexts == 0);
        CHECK(shmem_team_get_config(row, SHMEM_TEAM_NUM_CONTEXTS, &config) == 0 && config.num_contexts == 3);
        CHECK(shmem_team_get_config(SHMEM_TEAM_INVALID, 0, &config) != 0);
        shmem_team_destroy(row), shmem_team_destroy(column);
    }
}

TEST(the_shared_team_is_those_that_have_pointers) {
    static int global;
    int *block = shmem_malloc(sizeof *block), local = 0, on_stack;
    global = *block = me;
    CHECK(shmem_team_sync(SHMEM_TEAM_SHARED) == 0);
    for (int pe = 0; pe < pes; pe++) {
        const int *theirs[] = {shmem_ptr(&global, pe), shmem_ptr(block, pe)};
        const int is_shared = shmem_team_translate_pe(SHMEM_TEAM_WORLD, pe, SHMEM_TEAM_SHARED) >= 0;
        CHECK(is_shared ? *theirs[0] == pe && *theirs[1] == pe : !theirs[0] && !theirs[1]);
        CHECK(shmem_pe_accessible(pe) && shmem_addr_accessible(block, pe) && !shmem_addr_accessible(&on_stack, pe));
        local += is_shared;
    }
    CHECK(local == shmem_team_n_pes(SHMEM_TEAM_SHARED) && shmem_ptr(block, me) == block && !shmem_ptr(&on_stack, me));
    CHECK(!shmem_pe_accessible(pes) && !shmem_pe_accessible(-1) && !shmem_addr_accessible(block, pes));
    shmem_free(block);
}

/* A new team reuses the words of the last one's barrier, which slower PEs may still be reading. */
TEST(teams_can_be_made_and_destroyed_without_end) {
    static int value;
    for (int round = 0; round < rounds; round++) {
        shmem_team_t team;
        const int size = pes - round % 2 * (pes / 2);
        CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, size, NULL, 0, &team) == 0);
        if (me >= size) continue;
        shmem_atomic_set(&value, round + 1, (me + 1) % size), shmem_quiet();
        shmem_team_sync(team);
        CHECK(shmem_atomic_fetch(&value, me) == round + 1);
        shmem_team_destroy(team);
    }
}

TEST(contexts_know_their_team_and_complete_when_destroyed) {
    static int words[2];
    shmem_ctx_t ctx, of_team;
    shmem_team_t team, found;
    CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, pes, NULL, 0, &team) == 0);
    CHECK(shmem_ctx_create(SHMEM_CTX_PRIVATE | SHMEM_CTX_NOSTORE, &ctx) == 0);
    CHECK(shmem_team_create_ctx(team, SHMEM_CTX_SERIALIZED, &of_team) == 0);
    CHECK(shmem_ctx_get_team(ctx, &found) == 0 && found == SHMEM_TEAM_WORLD);
    CHECK(shmem_ctx_get_team(SHMEM_CTX_DEFAULT, &found) == 0 && found == SHMEM_TEAM_WORLD);
    CHECK(shmem_ctx_get_team(of_team, &found) == 0 && found == team);
    CHECK(shmem_ctx_get_team(SHMEM_CTX_INVALID, &found) != 0 && found == SHMEM_TEAM_INVALID);
    shmem_p(ctx, &words[0], 1, next), shmem_p(of_team, &words[1], 2, next);
    shmem_ctx_destroy(ctx), shmem_team_destroy(team);
    shmem_sync_all();
    CHECK(words[0] == 1 && words[1] == 2);
    CHECK(shmem_team_create_ctx(SHMEM_TEAM_INVALID, 0, &ctx) != 0 && ctx == SHMEM_CTX_INVALID);
    shmem_ctx_quiet(ctx), shmem_ctx_fence(ctx), shmem_ctx_destroy(ctx);
}

TEST(running_out_of_contexts_is_an_error_that_passes) {
    static shmem_ctx_t made[10000];
    int count = 0;
    while (count < 10000 && shmem_ctx_create(0, &made[count]) == 0) count++;
    CHECK(count > 8000 && count < 10000 && made[count] == SHMEM_CTX_INVALID);
    shmem_ctx_destroy(made[5]);
    CHECK(shmem_ctx_create(0, &made[5]) == 0);
    while (count > 0) shmem_ctx_destroy(made[--count]);
}

TEST(the_library_names_itself) {
    int major, minor, level;
    char name[SHMEM_MAX_NAME_LEN];
    shmem_info_get_version(&major, &minor), shmem_info_get_name(name), shmem_query_thread(&level);
    CHECK(major == 1 && minor == 5 && SHMEM_MINOR_VERSION == 5 && strcmp(name, SHMEM_VENDOR_STRING) == 0);
    start_pes(0), shmem_init(), shmem_pcontrol(1, "ignored");
    CHECK(level == SHMEM_THREAD_MULTIPLE && _my_pe() == me && _num_pes() == pes);
}
