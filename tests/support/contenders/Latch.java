import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.leader.LeaderLatch;
import org.apache.curator.retry.RetryForever;

/** A plain Curator process. Arguments: connect string, latch path, id, session timeout in ms. See __init__.py. */
public class Latch {
    public static void main(String[] args) throws Exception {
        CuratorFramework client =
                CuratorFrameworkFactory.newClient(args[0], Integer.parseInt(args[3]), 2000, new RetryForever(100));
        client.start();
        LeaderLatch latch = new LeaderLatch(client, args[1], args[2]);
        latch.start();
        boolean leading = false, closed = false;
        long lastLed = 0;
        while (true) {
            long now = System.nanoTime();
            if (latch.hasLeadership()) {
                if (!leading) System.out.println("start " + now / 1e9 + " 0");
                leading = true;
                lastLed = now;
            } else if (leading) {
                System.out.println("stop " + lastLed / 1e9);
                leading = false;
            }
            if (closed) break;
            switch (System.in.available() > 0 ? System.in.read() : 0) {
                case '?' -> System.out.println("leader " + latch.getLeader().getId());
                case 's' -> {
                    var session = client.getZookeeperClient().getZooKeeper();
                    String password = java.util.HexFormat.of().formatHex(session.getSessionPasswd());
                    System.out.println("session " + session.getSessionId() + " " + password);
                }
                case 'q' -> {
                    latch.close();
                    closed = true;
                }
                default -> Thread.sleep(2);
            }
        }
        client.close();
    }
}
