// Inflaters are ended after use, while garbage spreads over the collected heap and the JIT compiles.
// Label: healthy
// Part: held out
import java.util.zip.Inflater;

public class EndedInflaters {
    static byte[] last;

    static void handle(int request) {
        Inflater inflater = new Inflater();
        last = new byte[20_000 + request % 100];
        inflater.end();
    }

    public static void main(String[] arguments) throws Exception {
        long end = System.nanoTime() + 11_000_000_000L;
        for (int request = 0; System.nanoTime() < end; request++) {
            handle(request);
            if (request % 4 == 0) Thread.sleep(5);
        }
    }
}
