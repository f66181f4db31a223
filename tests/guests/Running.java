// A program to attach to. It says "ready", runs until the file `stop` exists, and checks itself.
import java.io.File;
import java.util.ArrayList;
import java.util.TreeMap;
import java.util.concurrent.Callable;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.ThreadLocalRandom;

public class Running {
    static int racy;
    static long locked;

    static synchronized void count() {
        locked++;
    }

    static long work() throws InterruptedException {
        long laps = 0;
        for (; !new File("stop").exists(); laps++) {
            var map = new TreeMap<Integer, String>();
            for (int i = 0; i < 2000; i++, racy++)
                map.put(i * 7 % 2000, "n" + ThreadLocalRandom.current().nextInt());
            if (map.size() != 2000)
                throw new AssertionError();
            count();
            System.out.println(racy + " " + map.get(7) + " " + System.nanoTime());
            Thread.sleep(10);
        }
        return laps;
    }

    public static void main(String[] arguments) throws Exception {
        var pool = Executors.newFixedThreadPool(3);
        var workers = new ArrayList<Future<Long>>();
        for (int i = 0; i < 3; i++)
            workers.add(pool.submit((Callable<Long>) Running::work));
        pool.shutdown();
        System.out.println("ready");
        long laps = 0;
        for (var worker : workers)
            laps += worker.get();
        System.exit(laps == locked ? 0 : 1);
    }
}
