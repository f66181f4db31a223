import java.lang.management.ManagementFactory;
import java.util.concurrent.atomic.AtomicLong;

/** Threads that race, allocate, and hit null checks in compiled code. */
public class Race {
    record Tree(Tree left, Tree right) {
        static Tree grow(int depth) {
            return depth == 0 ? null : new Tree(grow(depth - 1), grow(depth - 1));
        }

        int size() {
            racy++;
            return left == null ? 1 : 1 + left.size() + right.size();
        }
    }

    static long racy;
    static final AtomicLong nodes = new AtomicLong(), nulls = new AtomicLong();

    static void work() {
        for (int round = 0; round < 600; round++) {
            try {
                nodes.addAndGet(Tree.grow(round % 100 == 99 ? 0 : 11).size());
            } catch (NullPointerException expected) {
                nulls.incrementAndGet();
            }
        }
    }

    public static void main(String[] arguments) throws InterruptedException {
        Thread[] threads = {new Thread(Race::work), new Thread(Race::work), new Thread(Race::work)};
        for (Thread thread : threads) thread.start();
        for (Thread thread : threads) thread.join();
        boolean collected = ManagementFactory.getGarbageCollectorMXBeans().stream()
                .anyMatch(collector -> collector.getCollectionCount() > 0);
        boolean compiled = ManagementFactory.getCompilationMXBean().getTotalCompilationTime() > 0;
        System.out.printf("%s nodes, %s nulls, %s, %s%n", nodes, nulls, collected, compiled);
        System.err.printf("racy: %d, at %d%n", racy, System.nanoTime());
    }
}
