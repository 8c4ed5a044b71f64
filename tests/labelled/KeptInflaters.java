// Inflaters are kept and never ended. The JIT compiles the loop while it runs.
// Label: leak
// Part: held out
import java.util.ArrayList;
import java.util.zip.Inflater;

public class KeptInflaters {
    static final ArrayList<Inflater> open = new ArrayList<>();

    static int handle(int request) {
        open.add(new Inflater()); // LEAK in Inflater
        return new byte[2000 + request % 100].length;
    }

    public static void main(String[] arguments) throws Exception {
        long end = System.nanoTime() + 11_000_000_000L;
        for (int request = 0; System.nanoTime() < end; request++) {
            handle(request);
            if (request % 4 == 0) Thread.sleep(5);
        }
    }
}
