/** Atomicity, on the JVM: two threads each find no instance, and each make one. */
public class DoubleCreation {
    private static final boolean IS_FIXED = System.getenv("FIXED") != null;
    private static final Object LOCK = new Object();
    private static volatile Settings instance;
    private static final Object[] SEEN = new Object[2];

    private static final class Settings {}

    private static Settings get() {
        synchronized (IS_FIXED ? LOCK : new Object()) {
            if (instance == null) instance = new Settings();
            return instance;
        }
    }

    private static Thread start(int number, long milliseconds) {
        Thread thread = new Thread() {
            @Override
            public void run() {
                try {
                    sleep(milliseconds);
                } catch (InterruptedException e) {
                    return;
                }
                SEEN[number] = get();
            }
        };
        thread.start();
        return thread;
    }

    public static void main(String[] arguments) throws InterruptedException {
        Thread first = start(0, 1), second = start(1, 25);
        first.join();
        second.join();
        System.exit(SEEN[0] == SEEN[1] ? 0 : 1);
    }
}
