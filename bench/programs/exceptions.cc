// Unwinds by exceptions in several threads, and by cancelling a thread that is in a syscall.
#include <atomic>
#include <future>
#include <iostream>
#include <stdexcept>
#include <vector>
#include <pthread.h>
#include <unistd.h>

static std::atomic<int> destroyed, naps;

struct Guard {
    ~Guard() { destroyed++; }
};

static void descend(int depth) {
    Guard guard;
    if (depth == 0)
        throw std::runtime_error("the bottom");
    descend(depth - 1);
}

static void throw_often() {
    for (int round = 0; round < 2000; round++) {
        try {
            descend(5);
        } catch (const std::runtime_error &) {
        }
    }
    descend(0);
}

static void *nap(void *) {
    for (Guard guard;; naps++)
        usleep(1000);
}

int main() {
    std::vector<std::future<void>> results;
    for (int thread = 0; thread < 3; thread++)
        results.push_back(std::async(std::launch::async, throw_often));
    for (auto &result : results) {
        try {
            result.get();
        } catch (const std::exception &error) {
            std::cout << error.what() << '\n';
        }
    }
    pthread_t napper;
    pthread_create(&napper, nullptr, nap, nullptr);
    while (naps < 3)
        usleep(1000);
    pthread_cancel(napper);
    pthread_join(napper, nullptr);
    std::cout << destroyed << " destructors ran\n";
}
