//! Every constant and call of OpenSHMEM 1.5: its prototype, and the Rust expression that carries it out.
//!
//! In a prototype `$T` is a type and `$N` its name. An expression has the parameters, `call`, and in a family with
//! a context form always `ctx`. Some deprecated families take more types than the standard asks, as programs expect.

use crate::types::*;

pub(crate) struct Family {
    pub(crate) types: Set,
    /// Each function also exists as `shmem_ctx_…`.
    pub(crate) has_context_form: bool,
    /// If its name has `$N_`, it can be called without that.
    pub(crate) is_generic: bool,
    pub(crate) prototype: &'static str,
    pub(crate) body: &'static str,
}

/// The body of a function that `glue.c` defines.
pub(crate) const IN_C: &str = "";

const fn typed(types: Set, prototype: &'static str, body: &'static str) -> Family {
    Family { types, has_context_form: false, is_generic: true, prototype, body }
}

const fn access(types: Set, prototype: &'static str, body: &'static str) -> Family {
    Family { has_context_form: true, ..typed(types, prototype, body) }
}

const fn old(types: Set, prototype: &'static str, body: &'static str) -> Family {
    Family { is_generic: false, ..typed(types, prototype, body) }
}

const fn one(prototype: &'static str, body: &'static str) -> Family {
    typed(UNTYPED, prototype, body)
}

const BYTES: Set = SIZED.or(MEMORY);
const EXTENDED_AMO: Set = AMO.or(FLOAT);
const WATCHED: Set = AMO.or(SHORT);
const OLD_ORDERED: Set = OLD_INTEGER.or(FLOAT).or(LONG_DOUBLE);

/// Each without its `SHMEM_`, and whether it also has the deprecated spelling `_SHMEM_…`.
#[rustfmt::skip]
pub(crate) const CONSTANTS: &[(&str, i32, bool)] = &[
    ("MAJOR_VERSION", 1, true), ("MINOR_VERSION", 5, true), ("MAX_NAME_LEN", 64, true),
    ("THREAD_SINGLE", 0, false), ("THREAD_FUNNELED", 1, false),
    ("THREAD_SERIALIZED", 2, false), ("THREAD_MULTIPLE", 3, false),
    ("CTX_SERIALIZED", 1, false), ("CTX_PRIVATE", 2, false), ("CTX_NOSTORE", 4, false),
    ("TEAM_NUM_CONTEXTS", 1, false), ("SIGNAL_SET", 0, false), ("SIGNAL_ADD", 1, false),
    ("MALLOC_ATOMICS_REMOTE", 1, false), ("MALLOC_SIGNAL_REMOTE", 2, false),
    // A bit each for less, equal and greater.
    ("CMP_LT", 1, true), ("CMP_EQ", 2, true), ("CMP_LE", 3, true),
    ("CMP_GT", 4, true), ("CMP_NE", 5, true), ("CMP_GE", 6, true),
    // The work arrays are never written.
    ("SYNC_VALUE", 0, true), ("SYNC_SIZE", 8, false), ("BARRIER_SYNC_SIZE", 8, true),
    ("BCAST_SYNC_SIZE", 8, true), ("COLLECT_SYNC_SIZE", 8, true), ("REDUCE_SYNC_SIZE", 8, true),
    ("ALLTOALL_SYNC_SIZE", 8, false), ("ALLTOALLS_SYNC_SIZE", 8, false), ("REDUCE_MIN_WRKDATA_SIZE", 1, true),
];

pub(crate) const VENDOR: &str = concat!("Doorbell ", env!("CARGO_PKG_VERSION"));

#[rustfmt::skip]
pub(crate) const SECTIONS: &[(&str, &[Family])] = &[
    ("Set-up and queries", &[
        one("void shmem_init(void)", "startup::init(call)"),
        one("int shmem_init_thread(int requested, int *provided)",
            "startup::init_thread(call, requested, provided)"),
        one("void shmem_query_thread(int *provided)", "queries::thread_level(call, provided)"),
        one("void shmem_finalize(void)", "ending::finalize(call)"),
        one("SHMEM_NORETURN_ shmem_global_exit(int status)", "ending::global_exit(call, status)"),
        one("int shmem_my_pe(void)", "queries::my_pe(call)"),
        one("int shmem_n_pes(void)", "queries::n_pes(call)"),
        one("int shmem_pe_accessible(int pe)", "queries::pe_accessible(call, pe)"),
        one("int shmem_addr_accessible(const void *addr, int pe)",
            "queries::addr_accessible(call, addr, pe)"),
        one("void *shmem_ptr(const void *dest, int pe)", "queries::ptr(call, dest, pe)"),
        one("void shmem_info_get_version(int *major, int *minor)", "queries::version(call, major, minor)"),
        one("void shmem_info_get_name(char *name)", "queries::name(call, name)"),
        one("void shmem_pcontrol(int level, ...)", IN_C),
    ]),
    ("The symmetric heap", &[
        one("void *shmem_malloc(size_t size)", "heap::allocate(call, size, 1)"),
        one("void *shmem_malloc_with_hints(size_t size, long hints)",
            "{ _ = hints; heap::allocate(call, size, 1) }"),
        one("void *shmem_calloc(size_t count, size_t size)",
            "heap::allocate_zeros(call, count.saturating_mul(size))"),
        one("void *shmem_align(size_t alignment, size_t size)", "heap::allocate(call, size, alignment)"),
        one("void *shmem_realloc(void *ptr, size_t size)", "heap::resize(call, ptr, size)"),
        one("void shmem_free(void *ptr)", "heap::free(call, ptr)"),
    ]),
    ("Teams and contexts", &[
        one("int shmem_team_my_pe(shmem_team_t team)", "teams::my_pe(call, team)"),
        one("int shmem_team_n_pes(shmem_team_t team)", "teams::n_pes(call, team)"),
        one("int shmem_team_get_config(shmem_team_t team, long mask, shmem_team_config_t *config)",
            "teams::get_config(call, team, mask, config)"),
        one("int shmem_team_translate_pe(shmem_team_t from, int pe, shmem_team_t to)",
            "teams::translate(call, from, pe, to)"),
        one("int shmem_team_split_strided(shmem_team_t parent, int start, int stride, int size, const \
             shmem_team_config_t *config, long mask, shmem_team_t *team)",
            "teams::split_strided(call, parent, [start, stride, size], Order { config, mask, team })"),
        one("int shmem_team_split_2d(shmem_team_t parent, int xrange, const shmem_team_config_t *xconfig, \
             long xmask, shmem_team_t *xteam, const shmem_team_config_t *yconfig, long ymask, shmem_team_t \
             *yteam)",
            "teams::split_2d(call, parent, xrange, [Order { config: xconfig, mask: xmask, team: xteam }, \
             Order { config: yconfig, mask: ymask, team: yteam }])"),
        one("void shmem_team_destroy(shmem_team_t team)", "teams::destroy(call, team)"),
        one("int shmem_ctx_create(long options, shmem_ctx_t *ctx)",
            "contexts::create(call, TeamHandle::WORLD, options, ctx)"),
        one("int shmem_team_create_ctx(shmem_team_t team, long options, shmem_ctx_t *ctx)",
            "contexts::create(call, team, options, ctx)"),
        one("void shmem_ctx_destroy(shmem_ctx_t ctx)", "contexts::destroy(call, ctx)"),
        one("int shmem_ctx_get_team(shmem_ctx_t ctx, shmem_team_t *team)",
            "contexts::get_team(call, ctx, team)"),
    ]),
    ("Remote memory access", &[
        access(RMA, "void shmem_$N_p($T *dest, $T value, int pe)",
            "rma::put_value(dest, value, pe, ctx, call)"),
        access(RMA, "$T shmem_$N_g(const $T *source, int pe)", "rma::get_value(source, pe, ctx, call)"),
        access(RMA, "void shmem_$N_put($T *dest, const $T *source, size_t nelems, int pe)",
            "rma::put(dest, source, nelems, pe, ctx, call, Blocking)"),
        access(BYTES, "void shmem_put$N($T *dest, const $T *source, size_t nelems, int pe)",
            "rma::put(dest, source, nelems, pe, ctx, call, Blocking)"),
        access(RMA, "void shmem_$N_put_nbi($T *dest, const $T *source, size_t nelems, int pe)",
            "rma::put(dest, source, nelems, pe, ctx, call, Deferred)"),
        access(BYTES, "void shmem_put$N_nbi($T *dest, const $T *source, size_t nelems, int pe)",
            "rma::put(dest, source, nelems, pe, ctx, call, Deferred)"),
        access(RMA, "void shmem_$N_get($T *dest, const $T *source, size_t nelems, int pe)",
            "rma::get(dest, source, nelems, pe, ctx, call, Blocking)"),
        access(BYTES, "void shmem_get$N($T *dest, const $T *source, size_t nelems, int pe)",
            "rma::get(dest, source, nelems, pe, ctx, call, Blocking)"),
        access(RMA, "void shmem_$N_get_nbi($T *dest, const $T *source, size_t nelems, int pe)",
            "rma::get(dest, source, nelems, pe, ctx, call, Deferred)"),
        access(BYTES, "void shmem_get$N_nbi($T *dest, const $T *source, size_t nelems, int pe)",
            "rma::get(dest, source, nelems, pe, ctx, call, Deferred)"),
        access(RMA, "void shmem_$N_iput($T *dest, const $T *source, ptrdiff_t dst, ptrdiff_t sst, size_t \
             nelems, int pe)",
            "rma::put_strided(call, ctx, (dest, dst), (source, sst), nelems, pe)"),
        access(SIZED, "void shmem_iput$N($T *dest, const $T *source, ptrdiff_t dst, ptrdiff_t sst, size_t \
             nelems, int pe)",
            "rma::put_strided(call, ctx, (dest, dst), (source, sst), nelems, pe)"),
        access(RMA, "void shmem_$N_iget($T *dest, const $T *source, ptrdiff_t dst, ptrdiff_t sst, size_t \
             nelems, int pe)",
            "rma::get_strided(call, ctx, (dest, dst), (source, sst), nelems, pe)"),
        access(SIZED, "void shmem_iget$N($T *dest, const $T *source, ptrdiff_t dst, ptrdiff_t sst, size_t \
             nelems, int pe)",
            "rma::get_strided(call, ctx, (dest, dst), (source, sst), nelems, pe)"),
        access(RMA, "void shmem_$N_put_signal($T *dest, const $T *source, size_t nelems, uint64_t \
             *sig_addr, uint64_t signal, int sig_op, int pe)",
            "rma::put_signal(call, ctx, (dest, source, nelems), (sig_addr, signal, sig_op), pe, Blocking)"),
        access(BYTES, "void shmem_put$N_signal($T *dest, const $T *source, size_t nelems, uint64_t \
             *sig_addr, uint64_t signal, int sig_op, int pe)",
            "rma::put_signal(call, ctx, (dest, source, nelems), (sig_addr, signal, sig_op), pe, Blocking)"),
        access(RMA, "void shmem_$N_put_signal_nbi($T *dest, const $T *source, size_t nelems, uint64_t \
             *sig_addr, uint64_t signal, int sig_op, int pe)",
            "rma::put_signal(call, ctx, (dest, source, nelems), (sig_addr, signal, sig_op), pe, Deferred)"),
        access(BYTES, "void shmem_put$N_signal_nbi($T *dest, const $T *source, size_t nelems, uint64_t \
             *sig_addr, uint64_t signal, int sig_op, int pe)",
            "rma::put_signal(call, ctx, (dest, source, nelems), (sig_addr, signal, sig_op), pe, Deferred)"),
        access(UNTYPED, "void shmem_fence(void)", "contexts::fence(call, ctx)"),
        access(UNTYPED, "void shmem_quiet(void)", "contexts::quiet(call, ctx)"),
    ]),
    ("Atomics", &[
        access(EXTENDED_AMO, "$T shmem_$N_atomic_fetch(const $T *source, int pe)",
            "atomics::fetch(source, load(), pe, ctx, call)"),
        access(EXTENDED_AMO, "void shmem_$N_atomic_fetch_nbi($T *fetch, const $T *source, int pe)",
            "atomics::fetch_later(fetch, source, load(), pe, ctx, call)"),
        access(EXTENDED_AMO, "$T shmem_$N_atomic_swap($T *dest, $T value, int pe)",
            "atomics::fetch(dest, op(Swap, value), pe, ctx, call)"),
        access(EXTENDED_AMO, "void shmem_$N_atomic_swap_nbi($T *fetch, $T *dest, $T value, int pe)",
            "atomics::fetch_later(fetch, dest, op(Swap, value), pe, ctx, call)"),
        access(AMO, "$T shmem_$N_atomic_compare_swap($T *dest, $T cond, $T value, int pe)",
            "atomics::fetch(dest, swap_if(cond, value), pe, ctx, call)"),
        access(AMO, "void shmem_$N_atomic_compare_swap_nbi($T *fetch, $T *dest, $T cond, $T value, int pe)",
            "atomics::fetch_later(fetch, dest, swap_if(cond, value), pe, ctx, call)"),
        access(AMO, "$T shmem_$N_atomic_fetch_inc($T *dest, int pe)",
            "atomics::fetch(dest, op(Add, 1), pe, ctx, call)"),
        access(AMO, "void shmem_$N_atomic_fetch_inc_nbi($T *fetch, $T *dest, int pe)",
            "atomics::fetch_later(fetch, dest, op(Add, 1), pe, ctx, call)"),
        access(AMO, "$T shmem_$N_atomic_fetch_add($T *dest, $T value, int pe)",
            "atomics::fetch(dest, op(Add, value), pe, ctx, call)"),
        access(AMO, "void shmem_$N_atomic_fetch_add_nbi($T *fetch, $T *dest, $T value, int pe)",
            "atomics::fetch_later(fetch, dest, op(Add, value), pe, ctx, call)"),
        access(BITWISE_AMO, "$T shmem_$N_atomic_fetch_and($T *dest, $T value, int pe)",
            "atomics::fetch(dest, op(And, value), pe, ctx, call)"),
        access(BITWISE_AMO, "void shmem_$N_atomic_fetch_and_nbi($T *fetch, $T *dest, $T value, int pe)",
            "atomics::fetch_later(fetch, dest, op(And, value), pe, ctx, call)"),
        access(BITWISE_AMO, "$T shmem_$N_atomic_fetch_or($T *dest, $T value, int pe)",
            "atomics::fetch(dest, op(Or, value), pe, ctx, call)"),
        access(BITWISE_AMO, "void shmem_$N_atomic_fetch_or_nbi($T *fetch, $T *dest, $T value, int pe)",
            "atomics::fetch_later(fetch, dest, op(Or, value), pe, ctx, call)"),
        access(BITWISE_AMO, "$T shmem_$N_atomic_fetch_xor($T *dest, $T value, int pe)",
            "atomics::fetch(dest, op(Xor, value), pe, ctx, call)"),
        access(BITWISE_AMO, "void shmem_$N_atomic_fetch_xor_nbi($T *fetch, $T *dest, $T value, int pe)",
            "atomics::fetch_later(fetch, dest, op(Xor, value), pe, ctx, call)"),
        access(EXTENDED_AMO, "void shmem_$N_atomic_set($T *dest, $T value, int pe)",
            "atomics::update(dest, op(Swap, value), pe, ctx, call)"),
        access(AMO, "void shmem_$N_atomic_inc($T *dest, int pe)",
            "atomics::update(dest, op(Add, 1), pe, ctx, call)"),
        access(AMO, "void shmem_$N_atomic_add($T *dest, $T value, int pe)",
            "atomics::update(dest, op(Add, value), pe, ctx, call)"),
        access(BITWISE_AMO, "void shmem_$N_atomic_and($T *dest, $T value, int pe)",
            "atomics::update(dest, op(And, value), pe, ctx, call)"),
        access(BITWISE_AMO, "void shmem_$N_atomic_or($T *dest, $T value, int pe)",
            "atomics::update(dest, op(Or, value), pe, ctx, call)"),
        access(BITWISE_AMO, "void shmem_$N_atomic_xor($T *dest, $T value, int pe)",
            "atomics::update(dest, op(Xor, value), pe, ctx, call)"),
    ]),
    ("Waiting and testing", &[
        typed(WATCHED, "void shmem_$N_wait_until($T *ivar, int cmp, $T value)",
            "_ = waits::until(call, ivar, cmp, value)"),
        typed(WATCHED, "int shmem_$N_test($T *ivar, int cmp, $T value)",
            "Words::new(call, ivar, 1, null(), cmp, One(value)).all(Test)"),
        typed(WATCHED, "void shmem_$N_wait_until_all($T *ivars, size_t nelems, const int *status, int cmp, $T \
             value)",
            "_ = Words::new(call, ivars, nelems, status, cmp, One(value)).all(Wait)"),
        typed(WATCHED, "size_t shmem_$N_wait_until_any($T *ivars, size_t nelems, const int *status, int cmp, \
             $T value)",
            "Words::new(call, ivars, nelems, status, cmp, One(value)).any(Wait)"),
        typed(WATCHED, "size_t shmem_$N_wait_until_some($T *ivars, size_t nelems, size_t *indices, const int \
             *status, int cmp, $T value)",
            "Words::new(call, ivars, nelems, status, cmp, One(value)).some(Wait, indices)"),
        typed(WATCHED, "int shmem_$N_test_all($T *ivars, size_t nelems, const int *status, int cmp, $T value)",
            "Words::new(call, ivars, nelems, status, cmp, One(value)).all(Test)"),
        typed(WATCHED, "size_t shmem_$N_test_any($T *ivars, size_t nelems, const int *status, int cmp, $T \
             value)",
            "Words::new(call, ivars, nelems, status, cmp, One(value)).any(Test)"),
        typed(WATCHED, "size_t shmem_$N_test_some($T *ivars, size_t nelems, size_t *indices, const int \
             *status, int cmp, $T value)",
            "Words::new(call, ivars, nelems, status, cmp, One(value)).some(Test, indices)"),
        typed(WATCHED, "void shmem_$N_wait_until_all_vector($T *ivars, size_t nelems, const int *status, int \
             cmp, $T *values)",
            "_ = Words::new(call, ivars, nelems, status, cmp, Each(values)).all(Wait)"),
        typed(WATCHED, "size_t shmem_$N_wait_until_any_vector($T *ivars, size_t nelems, const int *status, int \
             cmp, $T *values)",
            "Words::new(call, ivars, nelems, status, cmp, Each(values)).any(Wait)"),
        typed(WATCHED, "size_t shmem_$N_wait_until_some_vector($T *ivars, size_t nelems, size_t *indices, \
             const int *status, int cmp, $T *values)",
            "Words::new(call, ivars, nelems, status, cmp, Each(values)).some(Wait, indices)"),
        typed(WATCHED, "int shmem_$N_test_all_vector($T *ivars, size_t nelems, const int *status, int cmp, $T \
             *values)",
            "Words::new(call, ivars, nelems, status, cmp, Each(values)).all(Test)"),
        typed(WATCHED, "size_t shmem_$N_test_any_vector($T *ivars, size_t nelems, const int *status, int cmp, \
             $T *values)",
            "Words::new(call, ivars, nelems, status, cmp, Each(values)).any(Test)"),
        typed(WATCHED, "size_t shmem_$N_test_some_vector($T *ivars, size_t nelems, size_t *indices, const int \
             *status, int cmp, $T *values)",
            "Words::new(call, ivars, nelems, status, cmp, Each(values)).some(Test, indices)"),
        one("uint64_t shmem_signal_fetch(const uint64_t *sig_addr)", "waits::fetch_signal(call, sig_addr)"),
        one("uint64_t shmem_signal_wait_until(uint64_t *sig_addr, int cmp, uint64_t value)",
            "waits::until(call, sig_addr, cmp, value)"),
    ]),
    ("Locks", &[
        one("void shmem_set_lock(long *lock)", "locks::set(call, lock)"),
        one("int shmem_test_lock(long *lock)", "locks::test(call, lock)"),
        one("void shmem_clear_lock(long *lock)", "locks::clear(call, lock)"),
    ]),
    ("Collectives", &[
        one("void shmem_barrier_all(void)", "collectives::barrier_all(call)"),
        one("void shmem_sync_all(void)", "collectives::sync_all(call)"),
        one("int shmem_team_sync(shmem_team_t team)", "on_team(call, team, |it| it.sync())"),
        typed(RMA, "int shmem_$N_broadcast(shmem_team_t team, $T *dest, const $T *source, size_t nelems, \
             int root)",
            "on_team(call, team, |it| it.broadcast(dest, source, nelems, root, true))"),
        typed(MEMORY, "int shmem_broadcast$N(shmem_team_t team, $T *dest, const $T *source, size_t nelems, \
             int root)",
            "on_team(call, team, |it| it.broadcast(dest, source, nelems, root, true))"),
        typed(RMA, "int shmem_$N_collect(shmem_team_t team, $T *dest, const $T *source, size_t nelems)",
            "on_team(call, team, |it| it.collect(dest, source, nelems))"),
        typed(MEMORY, "int shmem_collect$N(shmem_team_t team, $T *dest, const $T *source, size_t nelems)",
            "on_team(call, team, |it| it.collect(dest, source, nelems))"),
        typed(RMA, "int shmem_$N_fcollect(shmem_team_t team, $T *dest, const $T *source, size_t nelems)",
            "on_team(call, team, |it| it.collect_equal(dest, source, nelems))"),
        typed(MEMORY, "int shmem_fcollect$N(shmem_team_t team, $T *dest, const $T *source, size_t nelems)",
            "on_team(call, team, |it| it.collect_equal(dest, source, nelems))"),
        typed(RMA, "int shmem_$N_alltoall(shmem_team_t team, $T *dest, const $T *source, size_t nelems)",
            "on_team(call, team, |it| it.all_to_all((dest, 1), (source, 1), nelems))"),
        typed(MEMORY, "int shmem_alltoall$N(shmem_team_t team, $T *dest, const $T *source, size_t nelems)",
            "on_team(call, team, |it| it.all_to_all((dest, 1), (source, 1), nelems))"),
        typed(RMA, "int shmem_$N_alltoalls(shmem_team_t team, $T *dest, const $T *source, ptrdiff_t dst, \
             ptrdiff_t sst, size_t nelems)",
            "on_team(call, team, |it| it.all_to_all((dest, dst), (source, sst), nelems))"),
        typed(MEMORY, "int shmem_alltoalls$N(shmem_team_t team, $T *dest, const $T *source, ptrdiff_t dst, \
             ptrdiff_t sst, size_t nelems)",
            "on_team(call, team, |it| it.all_to_all((dest, dst), (source, sst), nelems))"),
        typed(BITWISE_REDUCE, "int shmem_$N_and_reduce(shmem_team_t team, $T *dest, const $T *source, \
             size_t nelems)",
            "on_team(call, team, |it| it.reduce(dest, source, nelems, combine::and()))"),
        typed(BITWISE_REDUCE, "int shmem_$N_or_reduce(shmem_team_t team, $T *dest, const $T *source, \
             size_t nelems)",
            "on_team(call, team, |it| it.reduce(dest, source, nelems, combine::or()))"),
        typed(BITWISE_REDUCE, "int shmem_$N_xor_reduce(shmem_team_t team, $T *dest, const $T *source, \
             size_t nelems)",
            "on_team(call, team, |it| it.reduce(dest, source, nelems, combine::xor()))"),
        typed(RMA, "int shmem_$N_max_reduce(shmem_team_t team, $T *dest, const $T *source, size_t nelems)",
            "on_team(call, team, |it| it.reduce(dest, source, nelems, combine::max()))"),
        typed(RMA, "int shmem_$N_min_reduce(shmem_team_t team, $T *dest, const $T *source, size_t nelems)",
            "on_team(call, team, |it| it.reduce(dest, source, nelems, combine::min()))"),
        typed(RMA.or(COMPLEX), "int shmem_$N_sum_reduce(shmem_team_t team, $T *dest, const $T *source, \
             size_t nelems)",
            "on_team(call, team, |it| it.reduce(dest, source, nelems, combine::sum()))"),
        typed(RMA.or(COMPLEX), "int shmem_$N_prod_reduce(shmem_team_t team, $T *dest, const $T *source, \
             size_t nelems)",
            "on_team(call, team, |it| it.reduce(dest, source, nelems, combine::prod()))"),
    ]),
    ("Deprecated", &[
        one("void start_pes(int npes)", "{ _ = npes; startup::init(call) }"),
        one("int _my_pe(void)", "queries::my_pe(call)"),
        one("int _num_pes(void)", "queries::n_pes(call)"),
        one("void *shmalloc(size_t size)", "heap::allocate(call, size, 1)"),
        one("void *shmemalign(size_t alignment, size_t size)", "heap::allocate(call, size, alignment)"),
        one("void *shrealloc(void *ptr, size_t size)", "heap::resize(call, ptr, size)"),
        one("void shfree(void *ptr)", "heap::free(call, ptr)"),
        typed(EXTENDED_AMO, "$T shmem_$N_fetch(const $T *source, int pe)",
            "atomics::fetch(source, load(), pe, Ctx::DEFAULT, call)"),
        typed(EXTENDED_AMO, "$T shmem_$N_swap($T *dest, $T value, int pe)",
            "atomics::fetch(dest, op(Swap, value), pe, Ctx::DEFAULT, call)"),
        typed(AMO, "$T shmem_$N_cswap($T *dest, $T cond, $T value, int pe)",
            "atomics::fetch(dest, swap_if(cond, value), pe, Ctx::DEFAULT, call)"),
        typed(AMO, "$T shmem_$N_finc($T *dest, int pe)",
            "atomics::fetch(dest, op(Add, 1), pe, Ctx::DEFAULT, call)"),
        typed(AMO, "$T shmem_$N_fadd($T *dest, $T value, int pe)",
            "atomics::fetch(dest, op(Add, value), pe, Ctx::DEFAULT, call)"),
        typed(EXTENDED_AMO, "void shmem_$N_set($T *dest, $T value, int pe)",
            "atomics::update(dest, op(Swap, value), pe, Ctx::DEFAULT, call)"),
        typed(AMO, "void shmem_$N_inc($T *dest, int pe)",
            "atomics::update(dest, op(Add, 1), pe, Ctx::DEFAULT, call)"),
        typed(AMO, "void shmem_$N_add($T *dest, $T value, int pe)",
            "atomics::update(dest, op(Add, value), pe, Ctx::DEFAULT, call)"),
        one("void shmem_wait_until(long *ivar, int cmp, long value)",
            "_ = waits::until(call, ivar, cmp, value)"),
        one("void shmem_wait(long *ivar, long value)", "_ = waits::until(call, ivar, CMP_NE, value)"),
        old(WATCHED, "void shmem_$N_wait($T *ivar, $T value)",
            "_ = waits::until(call, ivar, CMP_NE, value)"),
        one("void shmem_barrier(int start, int log_stride, int size, long *sync)",
            "on_set(call, [start, log_stride, size], sync, |it| it.barrier())"),
        one("void shmem_sync(int start, int log_stride, int size, long *sync)",
            "on_set(call, [start, log_stride, size], sync, |it| it.sync())"),
        old(OLD_SIZED, "void shmem_broadcast$N($T *dest, const $T *source, size_t nelems, int root, int \
             start, int log_stride, int size, long *sync)",
            "on_set(call, [start, log_stride, size], sync, |it| it.broadcast(dest, source, nelems, root, \
             false))"),
        old(OLD_SIZED, "void shmem_collect$N($T *dest, const $T *source, size_t nelems, int start, int \
             log_stride, int size, long *sync)",
            "on_set(call, [start, log_stride, size], sync, |it| it.collect(dest, source, nelems))"),
        old(OLD_SIZED, "void shmem_fcollect$N($T *dest, const $T *source, size_t nelems, int start, int \
             log_stride, int size, long *sync)",
            "on_set(call, [start, log_stride, size], sync, |it| it.collect_equal(dest, source, nelems))"),
        old(OLD_SIZED, "void shmem_alltoall$N($T *dest, const $T *source, size_t nelems, int start, int \
             log_stride, int size, long *sync)",
            "on_set(call, [start, log_stride, size], sync, |it| it.all_to_all((dest, 1), (source, 1), \
             nelems))"),
        old(OLD_SIZED, "void shmem_alltoalls$N($T *dest, const $T *source, ptrdiff_t dst, ptrdiff_t sst, \
             size_t nelems, int start, int log_stride, int size, long *sync)",
            "on_set(call, [start, log_stride, size], sync, |it| it.all_to_all((dest, dst), (source, sst), \
             nelems))"),
        old(OLD_INTEGER, "void shmem_$N_and_to_all($T *dest, const $T *source, int nelems, int start, int \
             log_stride, int size, $T *work, long *sync)",
            "{ _ = work; on_set(call, [start, log_stride, size], sync, |it| it.reduce(dest, source, \
             it.count(nelems), combine::and())) }"),
        old(OLD_INTEGER, "void shmem_$N_or_to_all($T *dest, const $T *source, int nelems, int start, int \
             log_stride, int size, $T *work, long *sync)",
            "{ _ = work; on_set(call, [start, log_stride, size], sync, |it| it.reduce(dest, source, \
             it.count(nelems), combine::or())) }"),
        old(OLD_INTEGER, "void shmem_$N_xor_to_all($T *dest, const $T *source, int nelems, int start, int \
             log_stride, int size, $T *work, long *sync)",
            "{ _ = work; on_set(call, [start, log_stride, size], sync, |it| it.reduce(dest, source, \
             it.count(nelems), combine::xor())) }"),
        old(OLD_ORDERED, "void shmem_$N_max_to_all($T *dest, const $T *source, int nelems, int start, int \
             log_stride, int size, $T *work, long *sync)",
            "{ _ = work; on_set(call, [start, log_stride, size], sync, |it| it.reduce(dest, source, \
             it.count(nelems), combine::max())) }"),
        old(OLD_ORDERED, "void shmem_$N_min_to_all($T *dest, const $T *source, int nelems, int start, int \
             log_stride, int size, $T *work, long *sync)",
            "{ _ = work; on_set(call, [start, log_stride, size], sync, |it| it.reduce(dest, source, \
             it.count(nelems), combine::min())) }"),
        old(OLD_ORDERED.or(COMPLEX), "void shmem_$N_sum_to_all($T *dest, const $T *source, int nelems, int \
             start, int log_stride, int size, $T *work, long *sync)",
            "{ _ = work; on_set(call, [start, log_stride, size], sync, |it| it.reduce(dest, source, \
             it.count(nelems), combine::sum())) }"),
        old(OLD_ORDERED.or(COMPLEX), "void shmem_$N_prod_to_all($T *dest, const $T *source, int nelems, \
             int start, int log_stride, int size, $T *work, long *sync)",
            "{ _ = work; on_set(call, [start, log_stride, size], sync, |it| it.reduce(dest, source, \
             it.count(nelems), combine::prod())) }"),
    ]),
];
