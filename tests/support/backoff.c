/* Gloo's I/O thread polls a socket again at once if another thread holds its lock. With more ranks than cores, that
 * thread may be waiting for this very core, and the polling took a tenth of the tests' time. Here it sleeps a moment. */

#define _GNU_SOURCE
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <unistd.h>

static int is_gloo(void)
{
    static __thread char name[16];
    if (!name[0]) prctl(PR_GET_NAME, name);
    return !strcmp(name, "gloo_tcp_loop");
}

int epoll_wait(int poller, struct epoll_event *events, int most, int timeout)
{
    static __thread void *last;
    static __thread int repeats;
    if (!is_gloo()) return epoll_pwait(poller, events, most, timeout, 0);
    if (repeats >= 3) usleep(50);
    int count = epoll_pwait(poller, events, most, 0, 0);
    repeats = count > 0 && events[0].data.ptr == last ? repeats + 1 : 0;
    if (!count) count = epoll_pwait(poller, events, most, timeout, 0);
    last = count > 0 ? events[0].data.ptr : 0;
    return count;
}
