/* The lease protocol, for one block and one ticket. Three processes allocate, offer, claim, release, fork and sweep in
 * any order, and may drop a hold without the lock,
 * and up to DEATHS of them die, at any step. It follows lock.c, leases.c, members.c and fork.c in
 * _native/pool/, and proves the design rather than that code. Each BROKEN_ macro takes one rule out. */
#define PROCESSES 3
#define CHILD 2 /* the process that a fork starts */
#define DEATHS 2
#define GENERATIONS 2
#define NOBODY 255

/* The journalled records. */
#define REFERENCES 0
#define IN_USE 1
#define TICKET 2
#define HOLD(p) (3 + (p))
#define TAKEN(p) (3 + PROCESSES + (p))
byte record[3 + 2 * PROCESSES];
byte generation; /* not journalled */

byte undo_where[4], undo_old[4], undo_length;
byte owner = NOBODY; /* of the robust mutex */
bool owner_died;
bool lifeline[PROCESSES]; /* the member's file lock */

bool dropped[PROCESSES];  /* the hold is to be ended by the lock's next owner */

byte uses[PROCESSES]; /* the generation that a process reads and writes, or 0 */
byte handle;          /* the generation that the last handle names; it can be loaded at any later time */
bool unread;          /* that handle's offer has returned, and nobody has begun to claim it */
byte forker = NOBODY; /* who has the child's descriptor open */
bool born;
byte deaths;

#define me _pid
#define may_die(next) if :: next :: deaths < DEATHS -> goto die fi

inline store(where, value) {
    may_die(d_step { undo_where[undo_length] = where; undo_old[undo_length] = record[where]; undo_length++ });
    may_die(record[where] = value)
}

inline forget_entry() { undo_length--; undo_where[undo_length] = 0; undo_old[undo_length] = 0 }

inline commit() { may_die(d_step { skip; do :: undo_length -> forget_entry() :: else -> break od; skip }) }

#define holds (record[HOLD(0)] + record[HOLD(1)] + record[HOLD(2)])
/* is_safe: a process that uses the block has a hold on it, so it is not reused early.
 * is_owed: a hold that its process no longer uses belongs to a dead member, so a sweep will end it. */
#define is_safe(p) (!uses[p] || (record[HOLD(p)] && !dropped[p] && record[TAKEN(p)] && uses[p] == generation))
#define is_owed(p) (!record[HOLD(p)] || uses[p] || dropped[p] || (record[TAKEN(p)] && (!lifeline[p] || (p == CHILD && forker != NOBODY))))

inline check() {
    atomic {
        assert(record[REFERENCES] == holds + record[TICKET]);
        assert(record[IN_USE] == (record[REFERENCES] > 0));
        assert(is_safe(0) && is_safe(1) && is_safe(2));
        assert(is_owed(0) && is_owed(1) && is_owed(2));
        assert(!unread || (record[TICKET] && handle == generation))
    }
}

inline drop(which) {
    store(which, 0);
    store(REFERENCES, record[REFERENCES] - 1);
    if
    :: !record[REFERENCES] -> store(IN_USE, 0)
    :: else
    fi
}

inline drop_for_later() { d_step { uses[me] -> uses[me] = 0; dropped[me] = true } }

inline end_dropped_hold(p) {
    if
    :: dropped[p] ->
        if
        :: record[HOLD(p)] -> drop(HOLD(p)); commit()
        :: else
        fi;
        may_die(dropped[p] = false)
    :: else
    fi
}

inline lock() {
    may_die(d_step { owner == NOBODY -> owner = me });
    if
    :: owner_died ->
#ifdef BROKEN_NO_UNDO
        commit();
#endif
        do
        :: undo_length ->
            may_die(record[undo_where[undo_length - 1]] = undo_old[undo_length - 1]);
            may_die(d_step { forget_entry() })
        :: else -> break
        od;
        may_die(owner_died = false)
    :: else
    fi;
    check();
    end_dropped_hold(0); end_dropped_hold(1); end_dropped_hold(2)
}

inline unlock() { commit(); may_die(owner = NOBODY) }

inline hold(p) {
#ifndef BROKEN_DROP_STANDS
    dropped[p] = false;
#endif
    if
    :: !record[HOLD(p)] -> store(HOLD(p), 1); store(REFERENCES, record[REFERENCES] + 1)
    :: else
    fi
}

inline end_ticket() {
    if
    :: record[TICKET] -> drop(TICKET)
    :: else
    fi
}

inline allocate() {
    if
    :: !record[IN_USE] && generation < GENERATIONS ->
        store(IN_USE, 1); generation++; hold(me); commit(); uses[me] = generation
    :: else
    fi
}

inline offer() {
    if
    :: !record[TICKET] ->
        store(TICKET, 1); store(REFERENCES, record[REFERENCES] + 1); commit();
        d_step { handle = uses[me]; unread = true }
    :: else
    fi
}

#ifdef BROKEN_NO_GENERATION
#define handle_is_live (record[REFERENCES] > 0)
#else
#define handle_is_live (record[REFERENCES] > 0 && handle == generation)
#endif

inline claim() {
    if
    :: handle_is_live ->
        unread = false;
#ifdef BROKEN_TICKET_FIRST
        end_ticket(); commit(); hold(me);
#else
        hold(me); end_ticket();
#endif
        commit(); uses[me] = handle
    :: else -> assert(!unread)
    fi
}

inline sweep(p) {
    if
    :: record[TAKEN(p)] && !lifeline[p] ->
        if
        :: record[HOLD(p)] -> dropped[p] = false; drop(HOLD(p)); commit()
        :: else
        fi;
        store(TAKEN(p), 0)
    :: else
    fi
}

/* The parent's other threads cannot change its holds during a fork, so the model needs only the thread that forks. */
inline fork() {
    lock();
    if
    :: !born && !record[TAKEN(CHILD)] ->
        d_step { lifeline[CHILD] = true; forker = me };
        store(TAKEN(CHILD), 1); unlock();
#ifndef BROKEN_CHILD_HOLDS_LATE
        lock(); hold(CHILD); unlock();
#endif
        if
        :: d_step { born = true; uses[CHILD] = uses[me]; forker = NOBODY }
        :: d_step { lifeline[CHILD] = false; forker = NOBODY } /* the fork fails */
        :: deaths < DEATHS -> goto die
        fi
    :: else -> unlock()
    fi
}

active [PROCESSES] proctype member() {
    if
    :: me == CHILD ->
end_unborn:
        born;
#ifdef BROKEN_CHILD_HOLDS_LATE
        lock(); hold(me); unlock()
#endif
    :: else -> lock(); lifeline[me] = true; store(TAKEN(me), 1); unlock()
    fi;
    do
    :: lock();
        if
        :: !uses[me] -> allocate()
        :: uses[me] -> offer()
        :: handle -> claim()
        :: handle && uses[me] -> drop_for_later(); claim() /* the drop is another thread's */
        :: uses[me] -> uses[me] = 0; drop(HOLD(me))
        :: true -> sweep((me + 1) % PROCESSES)
        :: true -> sweep((me + 2) % PROCESSES)
        fi;
        unlock()
    :: drop_for_later()
    :: me == 0 && uses[me] && !born -> fork()
    od;
die:
    atomic {
        if
        :: deaths < DEATHS -> deaths++
        :: else /* several chose to die at once */
        fi;
        uses[me] = 0;
        lifeline[me] = false;
        if
        :: forker == me -> lifeline[CHILD] = false; forker = NOBODY
        :: else
        fi;
        if
        :: owner == me -> owner = NOBODY; owner_died = true
        :: else
        fi
    }
}
