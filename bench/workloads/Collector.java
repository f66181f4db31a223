import java.util.concurrent.atomic.AtomicInteger;

/**
 * Keeps trees alive, which four threads replace one by one, so that the collector stays busy. They take the trees
 * in one order, or else long turns would let most die young.
 */
public final class Collector {
    private static final int WORKERS = 4;
    private static final int TREES = 64;
    private static final int ROUNDS = 60;
    private static final int DEPTH = 15;

    private record Node(Node left, Node right, int sum) {}

    private Collector() {}

    private static Node grow(int height) {
        if (height == 1) {
            return new Node(null, null, 1);
        }
        Node left = grow(height - 1);
        Node right = grow(height - 1);
        return new Node(left, right, left.sum + right.sum);
    }

    public static void main(String[] arguments) throws InterruptedException {
        Node[] trees = new Node[TREES];
        AtomicInteger next = new AtomicInteger();
        Thread[] workers = new Thread[WORKERS];
        for (int worker = 0; worker < WORKERS; worker++) {
            workers[worker] = new Thread(() -> {
                for (int index; (index = next.getAndIncrement()) < ROUNDS * TREES; ) {
                    trees[index % TREES] = grow(DEPTH);
                }
            });
            workers[worker].start();
        }
        for (Thread worker : workers) {
            worker.join();
        }
        System.out.println(trees[0].sum);
    }
}
