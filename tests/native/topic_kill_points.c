/* topic_kill_points SCENARIO
 *
 * Runs a scenario of a topic or of a queue's bell again and again on a new pool, and kills its victim one step later
 * each time, until the victim gets to the end. Bells are judged first, before anything can have put them right. */
#include <poll.h>
#include <signal.h>
#include <sys/stat.h>

#include "harness.h"

static struct notes {
    _Atomic bool died;
    _Atomic unsigned done;
    char step[48];
} *notes;

static zl_pool_t *pool;
static zl_port_t topic, newest, patient, queue;
static unsigned steps_left;
static char folder[] = "/tmp/bells-XXXXXX";

static void burn_fuse(const char *name) {
    if (--steps_left) return;
    snprintf(notes->step, sizeof notes->step, "%s", name);
    notes->died = true;
    raise(SIGKILL);
}

static void in_folder(char *path, const zl_port_t *port) { sprintf(path, "%s/%u", folder, port->queue); }

static void watch_fifo(zl_port_t *port, bool for_room) {
    char path[64];
    in_folder(path, port);
    EXPECT(!mkfifo(path, 0600));
    EXPECT_OK(zl_bell_adopt_fifo(port, open(path, O_RDWR | O_NONBLOCK), folder, strrchr(path, '/') + 1));
    EXPECT_OK(zl_bell_watch(port, for_room));
}

static bool says(const zl_port_t *port, short event) {
    int bell = port->has_fifo ? port->fifo : event == POLLIN ? port->bell : port->ringer;
    return poll(&(struct pollfd){.fd = bell, .events = event}, 1, 0) == 1;
}

static void close_port(zl_port_t *port) {
    char path[64];
    if (!port->queue) return;
    in_folder(path, port);
    if (port->has_fifo) close(port->fifo), unlink(path);
    if (port->bell >= 0) close(port->bell), close(port->ringer);
    zl_release(pool, port->queue);
    *port = (zl_port_t){0};
}

/* Topics. As in put_letter(), a letter with an odd number has a block before it is published. */

static zl_status_t publish(uint64_t number) {
    marked_t marked = new_marked(pool, 20 * KIB, number);
    letter_t letter = {.number = number, .count = 1, .parcels = {{.marked = marked}}};
    zl_name(pool, marked.block, &letter.parcels[0].handle);
    zl_mail_t mail = {.short_bytes = sizeof letter, .count = 1, .blocks = &marked.block};
    memcpy(mail.bytes, &letter, sizeof letter);
    if (number % 2) {
        EXPECT_OK(zl_alloc(pool, sizeof letter, ZL_MESSAGE, true, &mail.message));
        memcpy(zl_address(pool, mail.message), &letter, sizeof letter);
    }
    zl_status_t status = zl_topic_publish(&topic, &mail);
    if (status) zl_drop_mail(pool, &mail);
    return status;
}

static zl_port_t subscribe(uint64_t depth, bool drops) {
    zl_port_t port = new_queue(pool, depth);
    EXPECT_OK(zl_topic_subscribe(&topic, port.queue, drops));
    return port;
}

static uint64_t next_number(zl_port_t *port) { /* 0 if there is none */
    letter_t letter;
    uint64_t promised = zl_topic_length(port);
    overwrite_free_blocks(pool, 20 * KIB);
    EXPECT_OK(zl_topic_attend(port));
    EXPECT_EQUAL(zl_queue_length(port), promised);
    return get_letter(port, &letter) ? letter.number : 0;
}

static void open_topic(void) {
    topic = (zl_port_t){.pool = pool, .bell = -1};
    EXPECT_OK(zl_alloc(pool, sizeof(zl_queue_t), ZL_TOPIC, true, &topic.queue));
    zl_queue_init(pool, topic.queue, UINT64_MAX);
    EXPECT_OK(publish(1));
}

static void open_with_readers(void) {
    open_topic();
    newest = subscribe(1, true);
    zl_release(pool, subscribe(1, false).queue); /* leaves a link to nothing */
    patient = subscribe(4, false);
    EXPECT_EQUAL(next_number(&patient), 1);
    watch_fifo(&patient, false);
}

static void publish_two(void) {
    for (; notes->done < 2; notes->done++) EXPECT_OK(publish(2 + notes->done));
}

static void judge_readers_agree(void) {
    bool rang = says(&patient, POLLIN);
    uint64_t last = next_number(&newest), expected = 2;
    EXPECT(last == 1 + notes->done || last == 2 + notes->done);
    EXPECT_EQUAL(zl_queue_at(pool, newest.queue)->dropped, last - 1);
    EXPECT(rang || last == 1);
    for (uint64_t number; (number = next_number(&patient)); expected++) {
        EXPECT_EQUAL(number, expected);
        EXPECT(number == last || says(&patient, POLLIN));
    }
    EXPECT(expected == last + 1 && !says(&patient, POLLIN));
}

/* Here it is the next publisher that finishes the victim's work, and not the readers. */
static void judge_next_publisher(void) {
    EXPECT_OK(publish(9));
    uint64_t count = 0;
    for (uint64_t number; (number = next_number(&patient)) != 9; count++) EXPECT_EQUAL(number, 2 + count);
    EXPECT(count == notes->done || count == notes->done + 1);
    EXPECT_EQUAL(next_number(&newest), 9);
    EXPECT_EQUAL(zl_queue_at(pool, newest.queue)->dropped, count + 1);
}

static void subscribe_read_and_leave(void) {
    zl_port_t own = subscribe(1, false);
    EXPECT_EQUAL(next_number(&own), 1);
    EXPECT_OK(zl_topic_leave(&own));
}

static void judge_nobody_blocks(void) {
    for (uint64_t number = 2; number < 5; number++) EXPECT_OK(publish(number));
    newest = subscribe(1, true);
    EXPECT_EQUAL(next_number(&newest), 4);
}

static void leave_a_dead_reader(void) {
    open_topic();
    patient = subscribe(2, false);
    EXPECT_OK(publish(2));
    EXPECT_EQUAL(publish(3), ZL_AGAIN);
    pid_t reader = checked_fork();
    if (!reader) _exit(zl_topic_attend(&patient));
    expect_success(reader);
}

static void publish_third(void) { EXPECT_OK(publish(3)); }
static void take_over(void) { EXPECT_OK(zl_topic_attend(&patient)); }

static void judge_resumed(void) {
    EXPECT_OK(publish(9));
    uint64_t read = 1;
    for (uint64_t number; (number = next_number(&patient)) != 9; read++) EXPECT(number);
    EXPECT_EQUAL(zl_queue_at(pool, patient.queue)->dropped + read, zl_queue_at(pool, topic.queue)->sequence);
    EXPECT(!next_number(&patient));
}

/* Bells */

static void watch_pipe_of_queue(void) {
    int ends[2];
    EXPECT(!pipe2(ends, O_NONBLOCK));
    queue = new_queue(pool, 2);
    queue.bell = ends[0], queue.ringer = ends[1];
    EXPECT_OK(zl_bell_watch(&queue, true));
}

static void watch_fifo_of_queue(void) {
    queue = new_queue(pool, 2);
    watch_fifo(&queue, true);
}

static void fill_and_empty(void) {
    letter_t letter;
    queue.has_fifo = false; /* so that it has to find the FIFO by its path */
    for (uint64_t number = 1; number <= 2; number++) EXPECT_OK(put_letter(&queue, 0, number, NULL, 0));
    EXPECT(get_letter(&queue, &letter) && get_letter(&queue, &letter));
}

static void judge_bell(void) {
    bool readable = says(&queue, POLLIN), writable = says(&queue, POLLOUT);
    uint64_t length = zl_queue_length(&queue);
    EXPECT((readable || !length) && (writable || length == 2));
    zl_bell_mend(&queue);
    EXPECT(says(&queue, POLLIN) == (length > 0) && says(&queue, POLLOUT) == (length < 2));
}

typedef struct scenario {
    const char *name;
    void (*setup)(void), (*act)(void), (*judge)(void); /* only `act` runs in the victim */
} scenario_t;

static const scenario_t SCENARIOS[] = {
    {"publish", open_with_readers, publish_two, judge_readers_agree},
    {"publish-again", open_with_readers, publish_two, judge_next_publisher},
    {"subscribe", open_topic, subscribe_read_and_leave, judge_nobody_blocks},
    {"lapse", leave_a_dead_reader, publish_third, judge_resumed},
    {"take-over", leave_a_dead_reader, take_over, judge_resumed},
    {"pipe", watch_pipe_of_queue, fill_and_empty, judge_bell},
    {"fifo", watch_fifo_of_queue, fill_and_empty, judge_bell},
};

static void run_trial(const scenario_t *scenario, unsigned steps) {
    memset(notes, 0, sizeof *notes);
    snprintf(failure_context, sizeof failure_context, "(step %u)", steps);
    pool = new_pool(12);
    CHANGE_SETTING(pool, cache_limit_bytes, MIB); /* too small for a huge page, which each trial would have to fill */
    scenario->setup();
    pid_t victim = checked_fork();
    if (!victim) {
        steps_left = steps;
        on_step = burn_fuse;
        scenario->act();
        _exit(0);
    }
    bool killed = was_killed(victim);
    EXPECT_EQUAL(killed, notes->died);
    snprintf(failure_context, sizeof failure_context, "(step %u, \"%s\")", steps, notes->step);
    scenario->judge();
    EXPECT_SOUND(pool);
    zl_port_t *ports[] = {&newest, &patient, &queue, &topic};
    for (size_t i = 0; i < COUNT(ports); i++) close_port(ports[i]);
    zl_sweep(pool, 1);
    for (uint32_t index = ZL_ROOT + 1; index < pool->header->blocks_end; index++) EXPECT(!zl_references(pool, index));
    expect_everything_back(pool);
}

int main(int argc, char **argv) {
    EXPECT(argc == 2 && mkdtemp(folder));
    notes = shared_zeroes(sizeof *notes);
    const scenario_t *scenario = SCENARIOS;
    while (strcmp(scenario->name, argv[1])) EXPECT(++scenario < SCENARIOS + COUNT(SCENARIOS));
    unsigned steps = 0;
    do run_trial(scenario, ++steps);
    while (notes->died);
    printf("deaths=%u\n", steps - 1);
    return rmdir(folder);
}
